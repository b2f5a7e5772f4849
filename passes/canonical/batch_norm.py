"""BatchNormalization folded into the linear operator before it.

With k = scale / sqrt(variance + epsilon):  BN(x * W + b) = x * (k W) + (k (b - mean) + shift).
"""

import numpy as np

from graphopt import (
    Array,
    Decline,
    Node,
    Pass,
    Pattern,
    Phase,
    Replacement,
    Rewriter,
    Value,
    const,
    op,
    optional,
    rule,
)

from ..common.uses import require_free_rounding


def _norm_after(*op_types: str) -> Pattern:
    linear = op(*op_types)("x", const("weight"), optional(const("bias")), name="linear")
    return op.BatchNormalization(linear, const(), const(), const(), const(), name="norm")


@rule(_norm_after("Conv"))
def into_conv(
    rw: Rewriter, x: Value, weight: Array, bias: Array | None, linear: Node, norm: Node
) -> Replacement:
    k, new_bias = _affine(rw, linear, norm, bias)
    per_filter = k.reshape(-1, *[1] * (weight.ndim - 1))
    return rw.copy(linear, x, *_stored_like(weight, weight * per_filter, new_bias)).outputs


@rule(_norm_after("ConvTranspose"))
def into_conv_transpose(
    rw: Rewriter, x: Value, weight: Array, bias: Array | None, linear: Node, norm: Node
) -> Replacement:
    k, new_bias = _affine(rw, linear, norm, bias)
    groups = rw.attribute(linear, "group")
    # The weight is laid out [group, input, output within the group, kernel].
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    scaled = (grouped * k.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    return rw.copy(linear, x, *_stored_like(weight, scaled, new_bias)).outputs


@rule(_norm_after("Gemm"))
def into_gemm(
    rw: Rewriter, x: Value, weight: Array, bias: Array | None, linear: Node, norm: Node
) -> Replacement:
    added = None if bias is None else rw.attribute(linear, "beta") * bias.astype(np.float64)
    k, new_bias = _affine(rw, linear, norm, added)
    scaled = weight * (k[:, None] if rw.attribute(linear, "transB") else k)
    return rw.copy(linear, x, *_stored_like(weight, scaled, new_bias), beta=None).outputs


@rule(_norm_after("MatMul"))
def into_mat_mul(rw: Rewriter, x: Value, weight: Array, linear: Node, norm: Node) -> Replacement:
    if rw.rank(x) != 2 or weight.ndim != 2:
        return Decline("the normalized axis is not the product's last")
    k, new_bias = _affine(rw, linear, norm, None)
    return rw.op.Gemm(x, *_stored_like(weight, weight * k, new_bias))


def _affine(rw: Rewriter, linear: Node, norm: Node, bias: Array | None) -> tuple[Array, Array]:
    """The factor k for each channel, and the bias that the linear operator ends up with."""
    if rw.attribute(norm, "training_mode") or any(output.name for output in norm.outputs[1:]):
        raise Decline("it uses the statistics of the batch")
    if rw.sole_consumer(linear.outputs[0]) is not norm:
        raise Decline("the value before the normalization is used elsewhere")
    require_free_rounding(norm.outputs[0])
    scale, shift, mean, variance = (np.asarray(rw.constant(v), np.float64) for v in norm.inputs[1:])
    if scale.ndim != 1:
        raise Decline("its statistics are not per channel")
    with np.errstate(all="ignore"):
        k = scale / np.sqrt(variance + rw.attribute(norm, "epsilon"))
        return k, k * ((0 if bias is None else bias) - mean) + shift


def _stored_like(weight: Array, *arrays: Array) -> list[Array]:
    with np.errstate(over="ignore"):
        stored = [array.astype(weight.dtype) for array in arrays]
    if not all(np.isfinite(array).all() for array in stored):
        raise Decline(f"the folded weights do not fit {weight.dtype}")
    return stored


BATCH_NORM = Pass(
    "fold-batch-norm",
    [into_conv, into_conv_transpose, into_gemm, into_mat_mul],
    description="Fold BatchNormalization into Conv, ConvTranspose, Gemm and MatMul",
    phase=Phase.CANONICALIZE,
)
