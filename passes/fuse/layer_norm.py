"""LayerNormalization and RMSNormalization."""

import math
from collections.abc import Sequence

import numpy as np

from graphopt import (
    Array,
    Decline,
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
from graphopt.toolkit import static

from ..common.reshaping import padded
from .cores import as_type, stored
from .normalization import ROOT, Normalization, find_normalizations

# A scale is stored at the full normalized shape, even where the model has none.
_MAX_NEW_SCALE_SIZE = 1 << 16


@rule(ROOT, hint="LayerNorm")
def layer_norm(rw: Rewriter, root: Node) -> Replacement:
    return _fuse(rw, "LayerNormalization", find_normalizations(rw, root, centred=True))


@rule(ROOT, hint="RMSNorm")
def rms_norm(rw: Rewriter, root: Node) -> Replacement:
    found = [norm for norm in find_normalizations(rw, root, centred=False) if not norm.bias.any()]
    return _fuse(rw, "RMSNormalization", found) if found else None


def _fuse(rw: Rewriter, op_type: str, found: Sequence[Normalization]) -> Replacement:
    if (shape := static(rw.shape(found[0].x)[found[0].axis :])) is None:
        return Decline("the normalized axes have no fixed size")
    norm = next((n for n in found if _fits(n.scale, shape) and _fits(n.bias, shape)), None)
    if norm is None:
        return Decline("its scale or bias varies along an axis that is not normalized")
    if math.prod(shape) > max(_MAX_NEW_SCALE_SIZE, norm.scale.size):
        return Decline("its scale would be a large constant")
    result, scale, bias = _affine(rw, norm, shape)
    x = as_type(rw, norm.x, rw.dtype(result))
    fused = rw.node(op_type, x, scale, bias, axis=-len(shape), epsilon=norm.epsilon)
    return {result: fused.outputs[0]}


def _affine(
    rw: Rewriter, norm: Normalization, shape: tuple[int, ...]
) -> tuple[Value, Value, Value | None]:
    """The value to replace, the scale and the bias. Those two need not be constants."""

    def constant(array: Array) -> Value:
        full = np.broadcast_to(array.reshape(array.shape[-len(shape) :]), shape)
        return rw.value(stored(full, rw.dtype(norm.result)))

    result, scale = norm.result, constant(norm.scale)
    if norm.bias.any():
        return result, scale, constant(norm.bias)
    if (norm.scale == 1).all() and (step := _parameter_after(rw, result, "Mul", shape)):
        result, scale = step
    if norm.centred and (step := _parameter_after(rw, result, "Add", shape)):
        return step[0], scale, step[1]
    return result, scale, None


def _parameter_after(
    rw: Rewriter, x: Value, op_type: str, shape: tuple[int, ...]
) -> tuple[Value, Value] | None:
    """The result and the other operand, if all that reads `x` applies one of that `shape`."""
    applied = value("y", op(op_type)("x", value("parameter", shape=shape)))
    found = rw.match(used_by(exclusive("x"), applied), x)
    return (found["y"], found["parameter"]) if found and found["parameter"] is not x else None


def _fits(array: Array, shape: tuple[int, ...]) -> bool:
    return set(padded(array.shape, len(shape))[: -len(shape)]) <= {1}


LAYER_NORM = Pass(
    "fuse-layer-norm",
    [layer_norm],
    description="Write LayerNormalization for its decompositions (opset 17)",
)
RMS_NORM = Pass(
    "fuse-rms-norm",
    [rms_norm],
    description="Write RMSNormalization for its decompositions (opset 23)",
)
