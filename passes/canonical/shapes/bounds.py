"""Computed targets and bounds that a constant can stand for at every size."""

import numpy as np

from graphopt import Decline, Node, Replacement, Rewriter, Value, at_least, op, rule

from ...common.reshaping import with_constant_target


@rule(op.Reshape("x", "target", name="node"))
def constant_reshape_target(rw: Rewriter, node: Node, x: Value, target: Value) -> Replacement:
    if rw.tensor(target) is not None:
        return None
    return with_constant_target(rw, x, rw.shape(node.outputs[0]))


@rule(op.Expand("x", "target", name="node"))
def constant_expand_target(rw: Rewriter, node: Node, x: Value, target: Value) -> Replacement:
    """An axis that keeps its length needs only a 1 in the target."""
    if rw.tensor(target) is not None:
        return None
    result = rw.shape(node.outputs[0])
    source = (1,) * (len(result) - rw.rank(x)) + rw.shape(x)
    entries = [1 if new == old else new for old, new in zip(source, result, strict=True)]
    if not all(isinstance(entry, int) for entry in entries):
        return Decline("the tensor is repeated a dynamic number of times")
    return rw.op.Expand(x, np.array(entries, np.int64))


@rule(op.Slice("x", "starts", "ends", ..., name="node"))
def slice_from_the_end(
    rw: Rewriter, node: Node, x: Value, starts: Value, ends: Value
) -> Replacement:
    """A bound at a fixed distance from the end of its axis is a negative constant."""
    if rw.tensor(starts) is not None and rw.tensor(ends) is not None:
        return None
    bounds = [_counted_from_the_end(rw, node, x, bound) for bound in (starts, ends)]
    if bounds[0] is starts and bounds[1] is ends:
        return Decline("the bounds are not at a fixed distance from either end")
    return rw.copy(node, x, *bounds).outputs[0]


def _counted_from_the_end(rw: Rewriter, node: Node, x: Value, bound: Value) -> Value:
    indices = rw.shapes.contents(bound)
    if indices is None or all(isinstance(index, int) for index in indices):
        return bound
    axes = rw.attribute(node, "axes") or range(len(indices))
    steps = rw.attribute(node, "steps") or [1] * len(indices)
    dtype = rw.dtype(bound).numpy()
    constants = []
    for index, axis, step in zip(indices, axes, steps, strict=True):
        length = rw.shape(x)[axis]
        if isinstance(index, int):
            constants.append(index)
        elif step > 0 and at_least(index, length):
            constants.append(np.iinfo(dtype).max)
        elif isinstance(offset := index - length, int) and offset < 0 and at_least(index, 0):
            constants.append(offset)
        else:
            return bound
    return rw.value(np.array(constants, dtype))


@rule(op.Gather("x", "indices", name="node"))
def gather_from_the_end(rw: Rewriter, node: Node, x: Value, indices: Value) -> Replacement:
    contents = None if rw.tensor(indices) is not None else rw.shapes.contents(indices)
    if not contents or rw.opset < 11:
        return None
    length = rw.shape(x)[rw.attribute(node, "axis")]
    offsets = [index - length for index in contents]
    is_counted_back = all(isinstance(offset, int) and offset < 0 for offset in offsets)
    # A negative index would wrap once more, except for -1 on an empty axis, which fails anyway.
    is_natural = all(index == length - 1 or at_least(index, 0) for index in contents)
    if isinstance(length, int) or not (is_counted_back and is_natural):
        return None
    shape = [dim for dim in rw.shape(indices) if isinstance(dim, int)]
    return rw.copy(node, x, np.array(offsets, np.int64).reshape(shape)).outputs[0]


RULES = [constant_reshape_target, constant_expand_target, slice_from_the_end, gather_from_the_end]
