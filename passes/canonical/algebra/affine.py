"""Nodes that scale and shift a tensor by constants, and the arithmetic of those constants."""

from dataclasses import dataclass, replace

import numpy as np

from graphopt import Array, DataType, Decline, Node, Rewriter, Value
from graphopt.toolkit import FLOATS, feeds_a_step

from ...common.axes import operand

AFFINE = ("Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization")

_LARGEST_SHIFT, _LARGEST_HALF_SHIFT = 256, 8
_ONE, _ZERO = np.ones(()), np.zeros(())
# Larger constants are tables, such as position embeddings, and are not worth reading.
_MAX_CONSTANT_SIZE = 1 << 16


@dataclass(frozen=True, eq=False)
class Affine:
    """`x * scale + shift`. The constants are float64, and broadcast as ONNX operands do."""

    x: Value
    scale: Array
    shift: Array

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    def after(self, first: "Affine") -> "Affine":
        with np.errstate(all="ignore"):
            shift = first.shift * self.scale + self.shift if first.shifts else self.shift
            return Affine(first.x, np.asarray(first.scale * self.scale), np.asarray(shift))

    def is_scalar(self, rw: Rewriter) -> bool:
        """Whether all elements are treated alike, and no axes are added."""
        rank = max(self.scale.ndim, self.shift.ndim)
        is_single = self.scale.size == self.shift.size == 1
        return is_single and (rank == 0 or rank <= rw.rank(self.x))

    def along(self, axis: int, size: int) -> "Affine":
        """The same with constants of shape (size,), or decline. `axis` counts from the end."""
        return replace(
            self, scale=_along(self.scale, axis, size), shift=_along(self.shift, axis, size)
        )


def affine_of(rw: Rewriter, node: Node | None) -> Affine | None:
    """What `node` does to floats, if it only scales and shifts them by finite constants.

    None as well ahead of Floor and its kin, where another grouping would change a whole number.
    """
    if node is None or rw.producer(node.outputs[0], *AFFINE) is None:
        return None
    if rw.shapes.dtype(node.outputs[0]) not in FLOATS:
        return None
    with np.errstate(all="ignore"):
        found = _batch_norm(rw, node) if node.op_type == "BatchNormalization" else _step(rw, node)
    if found is None or not (np.isfinite(found.scale).all() and np.isfinite(found.shift).all()):
        return None
    return None if feeds_a_step(node.outputs[0]) else found


def stored(array: Array, dtype: DataType) -> Array:
    """`array` as `dtype`, or decline if it overflows, or underflows as a whole."""
    with np.errstate(all="ignore"):
        result: Array = np.asarray(array).astype(dtype.numpy(), copy=False)
    peak = max(-np.min(array, initial=0), np.max(array, initial=0))
    limits = np.finfo(result.dtype)
    if not (peak == 0 or float(limits.smallest_normal) * 16 <= peak <= float(limits.max)):
        raise Decline(f"the folded constants do not fit {result.dtype}")
    return result


def require_no_cancellation(shift: Array, dtype: DataType) -> None:
    """A shift that centres large data must come before whatever rounds at the data's size."""
    if not np.abs(shift).max(initial=0) <= (
        _LARGEST_HALF_SHIFT if dtype.bitwidth <= 16 else _LARGEST_SHIFT
    ):
        raise Decline("a large shift would cancel after rounding, or overflow")


def _step(rw: Rewriter, node: Node) -> Affine | None:
    if node.op_type == "Neg":
        return Affine(operand(node), -_ONE, _ZERO)
    left, right = operand(node), operand(node, 1)
    if (constant := _floats(rw, right)) is not None:
        x, sign = left, _ONE
    elif (constant := _floats(rw, left)) is not None and node.op_type != "Div":
        x, sign = right, -_ONE
    else:
        return None
    match node.op_type:
        case "Add":
            return Affine(x, _ONE, constant)
        case "Sub":
            return Affine(x, np.asarray(sign), np.asarray(-sign * constant))
        case "Mul":
            return Affine(x, constant, _ZERO)
    return Affine(x, np.asarray(1 / constant), _ZERO)


def _batch_norm(rw: Rewriter, node: Node) -> Affine | None:
    """With k = scale / sqrt(variance + epsilon), it is k * x + (shift - k * mean)."""
    if rw.attribute(node, "training_mode") or any(output.name for output in node.outputs[1:]):
        return None
    statistics = [_floats(rw, operand(node, position)) for position in range(1, 5)]
    per_channel = [array for array in statistics if array is not None and array.ndim == 1]
    shape = rw.shapes.shape(operand(node))
    if len(per_channel) < 4 or shape is None or len(shape) < 2:
        return None
    scale, shift, mean, variance = (a.reshape(-1, *[1] * (len(shape) - 2)) for a in per_channel)
    k = scale / np.sqrt(variance + rw.attribute(node, "epsilon"))
    return Affine(operand(node), k, shift - k * mean)


def _floats(rw: Rewriter, value: Value) -> Array | None:
    tensor = rw.tensor(value)
    if tensor is None or not 0 < tensor.size <= _MAX_CONSTANT_SIZE:
        return None
    return tensor.numpy().astype(np.float64)


def _along(constant: Array, axis: int, size: int) -> Array:
    varies_there = constant.ndim >= -axis and constant.shape[axis] == constant.size == size
    if constant.size != 1 and not varies_there:
        raise Decline("the constant is neither a scalar nor one number for each channel")
    return np.broadcast_to(constant.ravel(), (size,))
