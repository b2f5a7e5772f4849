"""Patterns that scale and shift a tensor by constants, and the arithmetic of those constants."""

from dataclasses import dataclass, replace

import numpy as np

from graphopt import (
    Array,
    DataType,
    Decline,
    Node,
    Pattern,
    Rewriter,
    Value,
    const,
    extractor,
    op,
    value,
)
from graphopt.toolkit import FLOATS

from ...common.uses import free_to_round

_LARGEST_SHIFT, _LARGEST_HALF_SHIFT = 256, 8
_ONE, _ZERO = np.ones(()), np.zeros(())
# Larger constants are tables, such as position embeddings, and are not worth reading.
_MAX_CONSTANT_SIZE = 1 << 16


@dataclass(frozen=True, eq=False)
class Affine:
    """`node` gives `x * scale + shift`. The constants are float64, and broadcast as in ONNX."""

    node: Node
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
            return Affine(
                self.node, first.x, np.asarray(first.scale * self.scale), np.asarray(shift)
            )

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


@extractor(value("constant", const()))
def _floats(rw: Rewriter, constant: Value) -> Array | None:
    tensor = rw.tensor(constant)
    if tensor is None or not 0 < tensor.size <= _MAX_CONSTANT_SIZE:
        return None
    return tensor.numpy().astype(np.float64)


def _regroupable(step: Pattern) -> Pattern:
    return free_to_round(value("_", step, dtype=FLOATS))


@extractor(
    _regroupable(op("Mul", "Div")("x", _floats("k"), name="node") | op.Neg("x", name="node")),
    operands=["x"],
)
def scale(rw: Rewriter, node: Node, x: Value, k: Array | None) -> Affine:
    if k is None:
        return Affine(node, x, -_ONE, _ZERO)
    with np.errstate(all="ignore"):
        return _finite(node, x, k if node.op_type == "Mul" else 1 / k, _ZERO)


@extractor(
    _regroupable(
        op("Add", "Sub")("x", _floats("c"), name="node") | op.Sub(_floats("c"), "x", name="node")
    ),
    operands=["x"],
)
def shift(rw: Rewriter, node: Node, x: Value, c: Array) -> Affine:
    if node.op_type == "Add":
        return _finite(node, x, _ONE, c)
    return _finite(node, x, _ONE, -c) if x is node.inputs[0] else _finite(node, x, -_ONE, c)


_STATISTICS = [value("_", _floats(name), shape=["_"]) for name in ("gain", "bias", "mean", "var")]
_CHANNELS_FIRST = value("x", shape=("_", "_", ...))


@extractor(
    free_to_round(op.BatchNormalization(_CHANNELS_FIRST, *_STATISTICS, name="norm")), operands=["x"]
)
def batch_norm(
    rw: Rewriter, x: Value, norm: Node, gain: Array, bias: Array, mean: Array, var: Array
) -> Affine:
    """With k = gain / sqrt(var + epsilon), it is k * x + (bias - k * mean)."""
    if rw.attribute(norm, "training_mode") or any(output.name for output in norm.outputs[1:]):
        raise Decline("it uses the statistics of the batch")
    if rw.shapes.dtype(x) not in (*FLOATS, None):  # It is not known after a custom operator.
        raise Decline("its data is not float16, float or double")
    per_channel = (-1, *[1] * (rw.rank(x) - 2))
    with np.errstate(all="ignore"):
        k = gain / np.sqrt(var + rw.attribute(norm, "epsilon"))
        return _finite(norm, x, k.reshape(per_channel), (bias - k * mean).reshape(per_channel))


def affine(name: str, x: Pattern | str = "_") -> Pattern:
    """Any node that scales and shifts the floats `x` by constants. `name` binds its `Affine`."""
    return scale(name, x) | shift(name, x) | batch_norm(name, x)


@extractor(scale("step", "x"), operands=["x"])
def factor(rw: Rewriter, step: Affine) -> float:
    """A scale that is one number."""
    if not step.is_scalar(rw):
        raise Decline("the factor is not one number")
    return float(step.scale.item())


def _finite(node: Node, x: Value, scale: Array, shift: Array) -> Affine:
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        raise Decline("a constant is not finite")
    return Affine(node, x, np.asarray(scale), np.asarray(shift))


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


def _along(constant: Array, axis: int, size: int) -> Array:
    varies_there = constant.ndim >= -axis and constant.shape[axis] == constant.size == size
    if constant.size != 1 and not varies_there:
        raise Decline("the constant is neither a scalar nor one number for each channel")
    return np.broadcast_to(constant.ravel(), (size,))
