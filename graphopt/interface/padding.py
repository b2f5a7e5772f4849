"""Attention masks among a model's inputs, and outputs that are zero where those hide a token."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.files.ports import required_inputs
from graphopt.graph.axes import crossing_of
from graphopt.graph.builder import Builder
from graphopt.graph.dataflow import reads, reads_shape_only
from graphopt.graph.operators import PRODUCTS, VIEWS
from graphopt.graph.reader import Reader
from graphopt.graph.shapes import Shapes
from graphopt.interface.wrapping import Promise, map_outputs

# The inputs at which each operator takes a mask, or lengths.
ATTENDING = {
    "Softmax": (0,),
    "Attention": (3, 5, 6),
    "MultiHeadAttention": (4, 5),
    "GroupQueryAttention": (5, 10),
}


def attention_masks(model: ir.Model, shapes: Shapes) -> dict[ir.Value, set[ir.Node]]:
    """The inputs of two axes that reach attention with no product on the way, and where."""

    def attending(mask: ir.Value) -> set[ir.Node]:
        reached, found = {mask}, set()
        for value in (waiting := [mask]):  # grows as it is read
            for node, position in value.uses():
                if position in ATTENDING.get(node.op_type, ()):
                    found.add(node)
                is_lookup = position and node.op_type.startswith("Gather")
                is_mixed = node.op_type in (*PRODUCTS, *ATTENDING, "Einsum")
                if not (is_lookup or is_mixed or reads_shape_only(node)):
                    waiting += [output for output in node.outputs if output not in reached]
                    reached.update(node.outputs)
        return found

    rows = (value for value in required_inputs(model) if len(shapes.shape(value) or ()) == 2)
    return {x: nodes for x in rows if not is_looked_up(x) and (nodes := attending(x))}


def is_looked_up(value: ir.Value) -> bool:
    """Whether `value` holds ids, or positions in a table."""
    return any(
        (position and node.op_type.startswith("Gather"))
        or (node.op_type in (*VIEWS, "Cast") and not position and is_looked_up(node.outputs[0]))
        for node, position in value.uses()
    )


def zero_padded_outputs(model: ir.Model) -> dict[str, Promise]:
    """Make each output with a value for every token zero at the padded ones."""
    rw = Builder(model, Shapes(model))
    drafts: dict[ir.Value, ir.Value] = {}
    promises: dict[str, Promise] = {}
    for mask in attention_masks(model, rw.shapes):
        by_token = _by_token(rw, mask)
        for output in (y for y in model.graph.outputs if y in by_token and y not in drafts):
            is_swapped = rw.shape(output)[:2] != rw.shape(mask)
            real = rw.op.Cast(mask, to=int(ir.DataType.BOOL))
            real = rw.op.Transpose(real) if is_swapped else real
            if features := list(range(2, rw.rank(output))):
                real = rw.op.Unsqueeze(real, axes=features)
            drafts[output] = rw.op.Where(real, output, np.zeros((), rw.dtype(output).numpy()))
            promises[output.name or ""] = partial(_zeroed, mask.name or "", is_swapped)
    map_outputs(model, drafts)
    return promises


def _zeroed(mask: str, is_swapped: bool, feeds: Mapping[str, Array], output: Array) -> Array:
    result = np.array(output)
    result[(feeds[mask].T if is_swapped else feeds[mask]) == 0] = 0
    return result


def _by_token(rw: Reader, mask: ir.Value) -> set[ir.Value]:
    """The values that start with the batch and the tokens. A fixed length may also be a width."""
    sizes, graph = rw.shape(mask), rw.model.graph

    def leads(value: ir.Value) -> bool:
        return (rw.shapes.shape(value) or ())[:2] in (sizes, sizes[::-1])

    if not isinstance(sizes[1], int):
        return set(filter(leads, graph.outputs))
    found = set(filter(leads, graph.inputs))
    for node in (node for node in graph if not found.isdisjoint(reads(node))):
        crossing = None if node.op_type in VIEWS else crossing_of(rw, node)
        for at, output in enumerate(node.outputs):
            is_flat = (rw.shapes.shape(output) or ())[:1] == (math.prod(sizes),)
            if crossing and leads(output) and at < len(crossing.outputs):
                own = set(crossing.outputs[at][:2])
                if all(set(axes[:2]) != own for x, axes in crossing.operands(node) if x in found):
                    continue
            if leads(output) or (is_flat and len(rw.shapes.shape(output) or ()) == 2):
                found.add(output)
    return set(filter(leads, found))
