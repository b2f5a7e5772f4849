"""Operators that rearrange or repeat whole tensors."""

import math
from collections.abc import Sequence

import numpy as np

from graphopt.graph.shapes.arithmetic import at_least, is_zero_with, nonzero_or
from graphopt.graph.shapes.facts import Facts, Shape, is_small, simplest, static
from graphopt.graph.shapes.operators.call import Call, Underivable, known, normalize_axis, rule
from graphopt.graph.shapes.operators.elementwise import broadcast_shapes
from graphopt.graph.shapes.size import Dim


def _reshaped(call: Call, dims: Sequence[Dim | None]) -> Facts:
    elements, constants = call.input(0).elements, static(dims)
    if elements is None or constants is None:
        return call.result(dims)
    return call.result(dims, elements.reshape(constants))


@rule("Reshape")
def reshape(call: Call) -> Facts:
    source = call.input(0).shape
    target = call.entries(1, "shape")
    dims = [_target_dim(call, target, axis) for axis in range(len(target))]
    open_axes = [axis for axis, dim in enumerate(dims) if dim is None]
    others = [dim for dim in dims if dim is not None]
    # With allowzero the standard forbids -1 beside 0 too, but ONNX Runtime lets it pass.
    if -1 in target and not call.attribute("allowzero"):
        for entry, copied in zip(target, source or (), strict=False):
            if entry is not None and entry != -1:
                call.require(nonzero_or(entry, copied), 1)
    # The count of elements settles one open axis, unless the other axes may be empty.
    is_settled = -1 in target or all(at_least(dim, 1) for dim in others)
    if source is not None and len(open_axes) == 1 and is_settled and 0 not in others:
        dims[open_axes[0]] = math.prod(source) // math.prod(others)
    return _reshaped(call, dims)


def _target_dim(call: Call, target: list[Dim | None], axis: int) -> Dim | None:
    """The length that one entry of a Reshape's target stands for; None if it may be -1."""
    entry, source = target[axis], call.input(0).shape
    if entry is None or entry == -1 or not (-1 in target or at_least(entry, 0)):
        return None
    if call.attribute("allowzero") or at_least(entry, 1):
        return entry
    if source is None:
        return None
    if axis >= len(source):
        call.require(entry, 1)
        return entry
    if entry != 0 and _zero_cannot_copy(entry, target, source):
        return entry
    return nonzero_or(entry, source[axis])


def _zero_cannot_copy(entry: Dim, target: list[Dim | None], source: Shape) -> bool:
    """Whether an `entry` of 0 empties the source, so that copying a length for it fails.

    A second empty axis or a -1 would let it pass. Those cases are set aside; see docs/shapes.md.
    """
    return None not in target and is_zero_with(math.prod(source), entry)


@rule("Flatten")
def flatten(call: Call) -> Facts:
    source = call.shape(0)
    axis = call.attribute("axis", 1)
    return _reshaped(call, [math.prod(source[:axis]), math.prod(source[axis:])])


@rule("Squeeze")
def squeeze(call: Call) -> Facts:
    source = call.input(0).shape
    if source is None:
        return call.result(None)
    axes = call.ints(1, "axes")
    if axes:
        dropped = {normalize_axis(axis, len(source)) for axis in axes}
        return _reshaped(call, [dim for axis, dim in enumerate(source) if axis not in dropped])
    if all(isinstance(dim, int) or at_least(dim, 2) for dim in source):
        return _reshaped(call, [dim for dim in source if dim != 1])
    return call.result(None)


@rule("Unsqueeze")
def unsqueeze(call: Call) -> Facts:
    dims = list(call.shape(0))
    axes = known(call.ints(1, "axes"))
    rank = len(dims) + len(axes)
    for axis in sorted(normalize_axis(axis, rank) for axis in axes):
        dims.insert(axis, 1)
    return _reshaped(call, dims)


@rule("Transpose")
def transpose(call: Call) -> Facts:
    source, elements = call.input(0).shape, call.input(0).elements
    if source is None:
        order = call.attribute("perm")
        return call.result(None if order is None else [None] * len(order))
    order = call.attribute("perm") or range(len(source))[::-1]
    dims = [source[axis] for axis in order]
    return call.result(dims, None if elements is None else elements.transpose(order))


@rule("Expand")
def expand(call: Call) -> Facts:
    if call.input(0).shape is None or call.elements(1) is None:
        return call.result(None)
    target = tuple(call.fresh() if dim is None else dim for dim in call.entries(1))
    dims = broadcast_shapes([call.shape(0), target])
    elements, constants = call.input(0).elements, static(dims)
    if elements is None or constants is None or not is_small(constants):
        return call.result(dims)
    return call.result(dims, np.broadcast_to(elements, constants))


@rule("Tile")
def tile(call: Call) -> Facts:
    pairs = zip(call.shape(0), call.entries(1), strict=True)
    return call.result(None if times is None else dim * times for dim, times in pairs)


@rule("Concat")
def concat(call: Call) -> Facts:
    given = [facts.shape for facts in call.inputs if facts is not None]
    shapes = [shape for shape in given if shape is not None]
    if len(set(map(len, shapes))) != 1:
        raise Underivable
    axis = call.axis(len(shapes[0]))
    # ONNX Runtime does not hold an empty input to the lengths of the others.
    filled = [shape for shape in shapes if 0 not in shape] or shapes
    dims: list[Dim | None] = [simplest(*lengths) for lengths in zip(*filled, strict=True)]
    dims[axis] = sum(shape[axis] for shape in shapes) if len(shapes) == len(given) else None
    parts = [call.elements(index) for index in range(len(call.inputs))]
    arrays = [part for part in parts if part is not None]
    return call.result(dims, np.concatenate(arrays, axis) if len(arrays) == len(parts) else None)


@rule("Pad")
def pad(call: Call) -> Facts:
    dims: list[Dim | None] = list(call.shape(0))
    axes = call.ints(3) or range(len(dims))
    pads = call.entries(1, "pads") if call.has(1) or call.opset > 1 else []
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        is_known = before is not None and after is not None
        dims[axis] = known(dims[axis]) + known(before) + known(after) if is_known else None
    return call.result(dims)


@rule("DepthToSpace")
def depth_to_space(call: Call) -> Facts:
    batch, channels, height, width = call.shape(0)
    block = call.attribute("blocksize")
    return call.result([batch, channels // (block * block), height * block, width * block])


@rule("SpaceToDepth")
def space_to_depth(call: Call) -> Facts:
    batch, channels, height, width = call.shape(0)
    block = call.attribute("blocksize")
    return call.result([batch, channels * block * block, height // block, width // block])
