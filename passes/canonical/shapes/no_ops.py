"""Nodes that the shapes and types show to do nothing."""

from graphopt import Node, Replacement, Rewriter, Value, op, rule
from graphopt.toolkit import optional_operand


def _keeps_shape(rw: Rewriter, node: Node, x: Value) -> bool:
    return rw.shape(node.outputs[0]) == rw.shape(x)


@rule(op("Expand", "Flatten", "Reshape", "Squeeze", "Tile")("x", ..., name="node"))
def drop_same_shape(rw: Rewriter, node: Node, x: Value) -> Replacement:
    return x if _keeps_shape(rw, node, x) else None


@rule(op.Slice("x", ..., name="node"))
def drop_whole_slice(rw: Rewriter, node: Node, x: Value) -> Replacement:
    if not _keeps_shape(rw, node, x):
        return None
    steps = rw.attribute(node, "steps") or ()
    axes = rw.attribute(node, "axes") or range(len(steps))
    reversed_axes = [axis for axis, step in zip(axes, steps, strict=False) if step < 0]
    return x if all(rw.shape(x)[axis] == 1 for axis in reversed_axes) else None


@rule(op.Pad("x", ..., name="node"))
def drop_empty_pad(rw: Rewriter, node: Node, x: Value) -> Replacement:
    given = optional_operand(node, 1)
    pads = rw.attribute(node, "pads") if given is None else rw.shapes.contents(given)
    return x if pads is not None and all(pad == 0 for pad in pads) else None


@rule(op.Concat(name="node"))
def drop_empty_operands(rw: Rewriter, node: Node) -> Replacement:
    axis = rw.attribute(node, "axis")
    kept = [v for v in node.inputs if v and (not (shape := rw.shapes.shape(v)) or shape[axis] != 0)]
    if len(kept) == 1 and _keeps_shape(rw, node, kept[0]):
        return kept[0]
    return rw.op.Concat(*kept, axis=axis) if 1 < len(kept) < len(node.inputs) else None


@rule(op("Cast", "CastLike")("x", ..., name="node"))
def drop_same_type(rw: Rewriter, node: Node, x: Value) -> Replacement:
    dtype = rw.dtype(node.outputs[0])
    # A cast to an 8-bit float may saturate infinities, even from the same type.
    is_exact = not dtype.is_floating_point() or dtype.bitwidth > 8
    return x if rw.shapes.dtype(x) == dtype and is_exact else None


@rule(op.CastLike("x", "_", name="node"))
def cast_to_known_type(rw: Rewriter, node: Node, x: Value) -> Replacement:
    return rw.op.Cast(x, to=int(rw.dtype(node.outputs[0])), **node.attributes)


RULES = [
    drop_same_shape,
    drop_whole_slice,
    drop_empty_pad,
    drop_empty_operands,
    drop_same_type,
    cast_to_known_type,
]
