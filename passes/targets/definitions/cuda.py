"""The operators that only ONNX Runtime's CUDA provider has, written in standard operators.

Each follows its kernel's source under onnxruntime/contrib_ops/cuda/diffusion/, and declines what
that kernel refuses. Nothing here is shared with the passes that write these operators, so that a
mistake in one of them cannot cancel itself.
"""

from collections.abc import Sequence

import numpy as np

from graphopt import Builder, DataType, Decline, Node, Value, definition
from graphopt.toolkit import ORT_DOMAIN, operand, operands, optional_operand

from .standard import in_groups, standardized


# CUDA learns the layout of the weight as it prepacks it, which it does only to initializers.
@definition("NhwcConv", domain=ORT_DOMAIN, providers=("cuda",), prepacked=[1])
def nhwc_conv(rw: Builder, node: Node) -> Sequence[Value]:
    """nhwc_conv.cc: Conv with the channels last in the input, the weight and the output."""
    x, weight, *bias = operands(node)
    rank = rw.rank(weight)
    channels_second = [0, rank - 1, *range(1, rank - 1)]
    x, weight = (rw.op.Transpose(value, perm=channels_second) for value in (x, weight))
    y = rw.op.Conv(x, weight, *bias, **node.attributes)
    return [rw.op.Transpose(y, perm=[0, *range(2, rank), 1])]


@definition("GroupNorm", domain=ORT_DOMAIN, providers=("cuda",))
def group_norm(rw: Builder, node: Node) -> Sequence[Value]:
    return [_normalized(rw, node, operand(node))]


@definition("SkipGroupNorm", domain=ORT_DOMAIN, providers=("cuda",))
def skip_group_norm(rw: Builder, node: Node) -> Sequence[Value]:
    """group_norm_impl_kernel.cuh: the second output is the sum, which is what is normalized."""
    x, skip, bias = operand(node), operand(node, 3), optional_operand(node, 4)
    if rw.rank(skip) == 2:
        skip = rw.op.Unsqueeze(skip, axes=[1, 2])
    total = rw.op.Add(x if bias is None else rw.op.Add(x, bias), skip)
    return [_normalized(rw, node, total), total][: len(node.outputs)]


@definition("BiasSplitGelu", domain=ORT_DOMAIN, providers=("cuda",))
def bias_split_gelu(rw: Builder, node: Node) -> Sequence[Value]:
    """bias_split_gelu_impl.cu: the left half times the Gelu of the right half, in float32."""
    x, bias = operands(node)
    (width,) = rw.shape(bias)
    if rw.rank(x) != 3 or width not in (2560, 5120, 6144, 10240, 12288):
        raise Decline(f"CUDA's BiasSplitGelu refuses rank {rw.rank(x)} at a width of {width}")
    biased = rw.op.Cast(rw.op.Add(x, bias), to=DataType.FLOAT)
    left, right = rw.node("Split", biased, outputs=2, axis=2, split=[width // 2] * 2).outputs
    gate = rw.op.Add(rw.op.Erf(rw.op.Div(right, np.sqrt(2))), 1)
    product = rw.op.Mul(left, rw.op.Mul(rw.op.Mul(right, 0.5), gate))
    return [rw.op.Cast(product, to=rw.dtype(x))]


def _normalized(rw: Builder, node: Node, x: Value) -> Value:
    """group_norm_impl_kernel.cuh: channel c is in group c / (C / groups); all is in float32.

    The kernel's variance is E[x^2] - mean^2. This one subtracts the mean first.
    """
    _, gamma, beta, *_ = node.inputs
    groups = rw.attribute(node, "groups")
    _require_launchable(rw, node, x, groups)
    planes = rw.op.Transpose(rw.op.Cast(x, to=DataType.FLOAT), perm=[0, 3, 1, 2])
    epsilon = rw.attribute(node, "epsilon", 1e-5)
    rows = standardized(rw, in_groups(rw, planes, groups), [2], epsilon)
    unit = rw.op.Transpose(rw.op.Reshape(rows, rw.op.Shape(planes)), perm=[0, 2, 3, 1])
    y = rw.op.Add(rw.op.Mul(unit, gamma), beta)
    if rw.attribute(node, "activation") == 1:
        y = rw.op.Mul(y, rw.op.Sigmoid(y))
    return rw.op.Cast(y, to=rw.dtype(x))


def _require_launchable(rw: Builder, node: Node, x: Value, groups: int) -> None:
    """group_norm.cc, and LaunchGroupNormKernel in group_norm_impl.cu."""
    gamma, beta = operand(node, 1), operand(node, 2)
    if not rw.attribute(node, "channels_last", 1) or rw.rank(x) != 4:
        raise Decline(f"CUDA's {node.op_type} takes only 4-D inputs with the channels last")
    if {rw.dtype(gamma), rw.dtype(beta)} != {DataType.FLOAT}:
        raise Decline(f"CUDA's {node.op_type} takes gamma and beta only as float32")
    channels = rw.shape(gamma)[0]
    if isinstance(channels, int) and (channels % (2 * groups) or channels > 512 * groups):
        raise Decline(f"CUDA's {node.op_type} refuses {channels} channels in {groups} groups")


CUDA_DEFINITIONS = [nhwc_conv, group_norm, skip_group_norm, bias_split_gelu]
