"""What the uses of an input say about the values that it takes."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from graphopt.files.ports import required_inputs
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import upstream
from graphopt.graph.operators import COMPARISONS, ELEMENTWISE, MOVES, PRODUCTS


def inputs_of_unknown_range(model: ir.Model) -> list[str]:
    """Floats, and wide integers that are multiplied by weights. Ids, masks and pixels are not."""

    def is_unknown(value: ir.Value) -> bool:
        if not isinstance(value.type, ir.TensorType) or value.type.dtype.is_floating_point():
            return True
        if not value.type.dtype.is_integer() or value.type.dtype.bitwidth <= 8:
            return False
        products = (use for use in _uses(value, _scales) if use[0].op_type in PRODUCTS)
        return any(at == 0 and _is_constant(node.inputs[1]) for node, at in products)

    return [value.name or "" for value in required_inputs(model) if is_unknown(value)]


def vocabulary(ids: ir.Value) -> int:
    """The rows of the largest table that an input indexes, however that table is stored."""
    uses = _uses(ids, lambda node, at: at == 0 and node.op_type in (*MOVES, "Cast", "Clip"))
    tables = [node.inputs[0] for node, at in uses if at == 1 and node.op_type.startswith("Gather")]
    _, sources = upstream(filter(None, tables), lambda value: not _is_constant(value))
    tensors = [tensor for value in sources if (tensor := constant_tensor(value)) is not None]
    return max((tensor.shape.numpy()[0] for tensor in tensors if len(tensor.shape) == 2), default=0)


def _uses(start: ir.Value, passes: Callable[[ir.Node, int], bool]) -> Iterator[tuple[ir.Node, int]]:
    """The uses of `start`, and of the outputs of each use that `passes` it on."""
    values = [start]
    for value in values:  # grows as it is read
        for node, position in value.uses():
            yield node, position
            if passes(node, position):
                values += [output for output in node.outputs if output not in values]


def _scales(node: ir.Node, position: int) -> bool:
    if node.op_type in MOVES:
        return position == 0 or node.op_type == "Concat"
    others = (value for at, value in enumerate(node.inputs) if value and at != position)
    is_arithmetic = node.op_type in ELEMENTWISE and node.op_type not in COMPARISONS
    return is_arithmetic and all(map(_is_constant, others))


def _is_constant(value: ir.Value | None) -> bool:
    return value is not None and constant_tensor(value) is not None
