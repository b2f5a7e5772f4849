"""GroupNormalization: channels reshaped into groups, normalized, reshaped back and scaled."""

import math
from dataclasses import dataclass

import numpy as np

from graphopt import (
    Array,
    DataType,
    Decline,
    Dim,
    Node,
    Pass,
    Replacement,
    Rewriter,
    Value,
    exclusive,
    op,
    rule,
    used_by,
    value,
)
from graphopt.toolkit import axis_of, operand, reduced_axes, static

from ..common.reshaping import Shape, reshaped
from .cores import as_type, before_widening, obstacle, require_elements, stored
from .normalization import Normalization, find_normalizations, root_of
from .polynomial import Formulas, Polynomial

_UNIT = Polynomial.symbol("normalized")
_GROUPED = op.Reshape("x", ...)
_MERGED = used_by(exclusive("unit"), value("merged", op.Reshape("unit", ...)))
_IMAGE = value(shape=("_", "_", "_", "_", ...))


@dataclass(frozen=True)
class _GroupNorm:
    """`result` is the group normalization of `x`. Scale and bias are per channel, in float64."""

    x: Value
    groups: int
    epsilon: float
    scale: Array
    bias: Array
    result: Value


@rule(
    op("InstanceNormalization", "LayerNormalization")(_GROUPED, ..., name="root")
    | root_of(_GROUPED),
    hint="GroupNorm",
)
def group_norm(rw: Rewriter, root: Node) -> Replacement:
    norm = _find_group_norm(rw, root)
    require_elements(rw, rw.shape(norm.result))
    dtype = rw.dtype(norm.result)
    fused = rw.node(
        "GroupNormalization",
        as_type(rw, reshaped(rw, norm.x, rw.shape(norm.result)), dtype),
        stored(norm.scale, dtype),
        stored(norm.bias, dtype),
        num_groups=norm.groups,
        epsilon=norm.epsilon,
        # The standard takes E[x^2] - E[x]^2, which in float32 cancels on a flat or bright image.
        stash_type=DataType.DOUBLE,
    )
    return {norm.result: fused.outputs[0]}


@rule(root_of(_IMAGE | _GROUPED), hint="InstanceNorm")
def instance_norm(rw: Rewriter, root: Node, total: Node) -> Replacement:
    """One channel to a group. It is also the best form of a GroupNorm that cannot be written."""
    if min(reduced_axes(rw, total), default=0) != 2:
        return None
    if rw.rank(operand(total)) == 3:
        # Anywhere else, this is a LayerNorm.
        _find_group_norm(rw, root)
    norm = find_normalizations(rw, root, centred=True)[0]
    shape = rw.shape(norm.x)
    if norm.axis != 2 or not isinstance(channels := shape[1], int):
        return None
    scale, bias = (
        _per_channel(each, shape, shape[0], channels) for each in (norm.scale, norm.bias)
    )
    if scale is None or bias is None:
        return Decline("its scale or bias is not per channel")
    dtype = rw.dtype(norm.result)
    operands = as_type(rw, norm.x, dtype), stored(scale, dtype), stored(bias, dtype)
    return {norm.result: rw.op.InstanceNormalization(*operands, epsilon=norm.epsilon)}


def _find_group_norm(rw: Rewriter, root: Node) -> _GroupNorm:
    """The group normalization around `root`. Declines if there is none."""
    inner = _inner_normalization(rw, root)
    split, merge = rw.match(_GROUPED, inner.x), rw.match(_MERGED, inner.result)
    if split is None or merge is None:
        raise Decline("it does not stand between two Reshapes")
    grouped, shape = rw.shape(inner.x), rw.shape(merged := merge["merged"])
    groups, channels = _groups_and_channels(grouped[: inner.axis], shape)
    inner_scale = _per_channel(inner.scale, grouped, shape[0], channels)
    inner_bias = _per_channel(inner.bias, grouped, shape[0], channels)
    if inner_scale is None or inner_bias is None:
        raise Decline("its scale or bias is not per channel")

    x = before_widening(rw, split["x"])
    reason = None
    for result, formula in Formulas(rw, {merged: _UNIT}).following(merged):
        scale = _per_channel(formula.coefficient(_UNIT), shape, shape[0], channels)
        bias = _per_channel(formula.coefficient(), shape, shape[0], channels)
        is_affine = formula.terms.keys() - {()} == _UNIT.terms.keys()
        if scale is None or bias is None or not is_affine or rw.shape(result) != shape:
            continue
        if not (reason := obstacle(rw, result, x)):
            affine = inner_scale * scale, inner_bias * scale + bias
            return _GroupNorm(x, groups, inner.epsilon, *affine, result)
    raise Decline(str(reason))


def _inner_normalization(rw: Rewriter, root: Node) -> Normalization:
    if root.op_type not in ("InstanceNormalization", "LayerNormalization"):
        return find_normalizations(rw, root, centred=True)[0]
    x = operand(root)
    parameters = [rw.constant(each) for each in root.inputs[1:] if each is not None]
    arrays = [array.astype(np.float64) for array in parameters if array is not None]
    if len(arrays) < len(parameters) or any(output.name for output in root.outputs[1:]):
        raise Decline("its scale or bias is not constant, or it gives its statistics")
    scale, bias, *_ = *arrays, np.zeros(1)
    if root.op_type == "InstanceNormalization":
        axis, per_group = 2, (-1, *[1] * (rw.rank(x) - 2))
        scale, bias = scale.reshape(per_group), bias.reshape(per_group)
    else:
        axis = axis_of(rw, root)
    return Normalization(x, axis, rw.attribute(root, "epsilon"), True, scale, bias, root.outputs[0])


def _groups_and_channels(instances: Shape, shape: Shape) -> tuple[int, int]:
    """`instances` are the axes that are not normalized, and `shape` is the result's."""
    if len(shape) >= 3 and isinstance(channels := shape[1], int) and channels and shape[0] != 0:
        count = math.prod(instances)
        groups = count // shape[0] if instances[:1] != shape[:1] else math.prod(instances[1:])
        is_exact = groups * shape[0] == count
        if isinstance(groups, int) and is_exact and groups and channels % groups == 0:
            return groups, channels
    raise Decline("it does not normalize whole groups of channels")


def _per_channel(array: Array, shape: Shape, batch: Dim, channels: int) -> Array | None:
    """One entry a channel, if `array`, broadcast against `shape`, depends on nothing else."""
    if (array == array.flat[0]).all():
        return np.full(channels, array.flat[0])
    sizes = (1,) * (len(shape) - array.ndim) + array.shape
    end = 1 + max(axis for axis, size in enumerate(sizes) if size != 1)
    leading = static(shape[1:end])
    if len(sizes) != len(shape) or sizes[0] != 1 or shape[0] != batch or leading is None:
        return None
    if channels % math.prod(leading):
        return None
    full = np.broadcast_to(array.reshape(sizes[1:end]), leading)
    return np.repeat(full.ravel(), channels // full.size)


GROUP_NORM = Pass(
    "fuse-group-norm",
    [group_norm, instance_norm],
    description="Write GroupNormalization (opset 21) and InstanceNormalization for their patterns",
)
