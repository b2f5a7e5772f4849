"""The state that a model hands from one step to the next, such as a decoder's keys and values."""

from collections.abc import Iterator

import onnx_ir as ir

from graphopt.files.ports import required_inputs
from graphopt.files.walk import bodies
from graphopt.graph.operators import MOVES
from graphopt.graph.shapes import Shapes, Size

_MAX_FOLLOWED = 24
# For each attention operator: its inputs that are pasts, and the outputs that they become.
_PRESENTS = {
    ("", "Attention"): {4: 1, 5: 2},
    ("com.microsoft", "Attention"): {4: 1},
    ("com.microsoft", "GroupQueryAttention"): {3: 1, 4: 2},
    ("com.microsoft", "MultiHeadAttention"): {6: 1, 7: 2},
}


def find_caches(model: ir.Model, shapes: Shapes) -> dict[ir.Value, ir.Value]:
    """Each input of an open length that comes out again with more appended, and that output."""
    owners = {body: node for node in model.graph.all_nodes() for body in bodies(node)}
    caches = {}
    for past in required_inputs(model):
        shape = shapes.shape(past) or ()
        if len(shape) < 3 or not any(isinstance(dim, Size) for dim in shape[1:]):
            continue
        for value, has_grown in (reached := [(past, False)]):  # grows as it is read
            is_alike = len(value.shape or shapes.shape(value) or shape) == len(shape)
            if has_grown and is_alike and value in model.graph.outputs:
                caches[past] = value
                break
            if len(reached) < _MAX_FOLLOWED:
                reached += [(later, has_grown or grows) for later, grows in _onward(value, owners)]
    return caches


def _onward(value: ir.Value, owners: dict[ir.Graph, ir.Node]) -> Iterator[tuple[ir.Value, bool]]:
    owner = owners.get(value.graph) if value.graph else None
    if owner is not None and owner.op_type == "If" and value.is_graph_output() and value.graph:
        yield owner.outputs[list(value.graph.outputs).index(value)], False
    for node, position in value.uses():
        present = _PRESENTS.get((node.domain, node.op_type), {}).get(position)
        if present is not None and present < len(node.outputs):
            yield node.outputs[present], True
        elif node.op_type in (*MOVES, "Cast", "Where") and position == (node.op_type == "Where"):
            yield from ((output, node.op_type == "Concat") for output in node.outputs)
