"""What the kernels of ONNX Runtime's CUDA provider accept.

Each kernel's limit names the file that it was read in, under onnxruntime/ in ONNX Runtime's source.
"""

from collections.abc import Sequence

from graphopt import Builder, DataType, Node, Rewriter
from graphopt.toolkit import operand

from ..limits import SINGLE_OR_HALF, Limit, element_types, input_rank, opset_up_to

_MOST_CHANNELS_IN_A_GROUP = 512
_SPLIT_GELU_WIDTHS = (2560, 5120, 6144, 10240, 12288)


def _outside_functions(rw: Builder, node: Node) -> str | None:
    """Not the kernel's limit, but the checker's: no definition stands in within a function."""
    functions = (function.graph for function in rw.model.functions.values())
    graphs = (graph for top in functions for graph in (top, *top.subgraphs()))
    if isinstance(rw, Rewriter) and any(graph is rw.graph for graph in graphs):
        return "CUDA's own operators are not written into local functions"
    return None


def _constant_weight(rw: Builder, conv: Node) -> str | None:
    """core/providers/cuda/nn/conv.cc reads the weight as OHWI only if PrePack has seen it."""
    return "NhwcConv needs a constant weight" if rw.tensor(conv.inputs[1]) is None else None


def _channels_last(rw: Builder, norm: Node) -> str | None:
    """contrib_ops/cuda/diffusion/group_norm.cc"""
    if isinstance(rw, Rewriter) and rw.options.layout == "nchw":
        return "CUDA has a GroupNorm only for `--layout nhwc`"
    return None


def _group_width(rw: Builder, norm: Node) -> str | None:
    """LaunchGroupNormKernel in contrib_ops/cuda/diffusion/group_norm_impl.cu"""
    channels = rw.shape(operand(norm, 1))[0]
    if not isinstance(channels, int):
        return "CUDA's GroupNorm needs a fixed number of channels"
    width = channels // rw.attribute(norm, "groups" if norm.domain else "num_groups")
    if width % 2:
        return f"CUDA's GroupNorm needs an even number of channels in a group, not {width}"
    if width > _MOST_CHANNELS_IN_A_GROUP:
        return f"CUDA's GroupNorm takes at most {_MOST_CHANNELS_IN_A_GROUP} channels in a group"
    return None


def _rows(rw: Builder, norm: Node) -> str | None:
    """contrib_ops/cpu/skip_layer_norm_helper.h, which the CUDA kernel calls."""
    return None if rw.rank(operand(norm)) in (2, 3) else f"{norm.op_type} takes 2 or 3 axes"


def _split_gelu_width(rw: Builder, node: Node) -> str | None:
    """LaunchBiasSplitGeluKernel in contrib_ops/cuda/diffusion/bias_split_gelu_impl.cu"""
    if rw.shape(operand(node))[-1] in _SPLIT_GELU_WIDTHS:
        return None
    return f"BiasSplitGelu has kernels only for the widths {_SPLIT_GELU_WIDTHS}"


def _positive_scale(rw: Builder, attention: Node) -> str | None:
    """core/providers/cuda/llm/attention.cc"""
    return None if rw.attribute(attention, "scale", 1) > 0 else "Attention needs a positive scale"


def _in_half(rw: Builder, attention: Node) -> str | None:
    """contrib_ops/cuda/bert/group_query_attention.cc"""
    if rw.dtype(operand(attention)) in (DataType.FLOAT16, DataType.BFLOAT16):
        return None
    return (
        "CUDA's GroupQueryAttention takes no float32; first convert the model with `--float16`, "
        "and its caches with `--io-type`"
    )


def _never_empty(rw: Builder, node: Node) -> str | None:
    """The kernels of contrib_ops/cuda/diffusion/ launch a grid of the tensor's size, even of 0."""
    is_at_risk = any(map(rw.shapes.may_be_empty, rw.shape(operand(node))))
    return f"{node.op_type} fails on an empty tensor" if is_at_risk else None


# contrib_ops/cuda/diffusion/group_norm.cc registers the types and requires four axes.
_GROUP_NORM = [_outside_functions, SINGLE_OR_HALF, input_rank(4), _group_width, _never_empty]
_SKIP_NORM = [SINGLE_OR_HALF, _rows]

CUDA_OPERATORS: dict[str, Sequence[Limit]] = {
    # core/providers/cuda/llm/attention.cc registers these types, for opsets 23 and 24.
    "Attention": [
        element_types(DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16),
        opset_up_to(24, "Attention has no kernel from opset 25 on"),
        _positive_scale,
    ],
    # CUDA has no kernel for it, so it is written only where it can go on to become a GroupNorm.
    "GroupNormalization": [_outside_functions, _channels_last, SINGLE_OR_HALF, _group_width],
    # contrib_ops/cuda/diffusion/bias_split_gelu.cc registers the types and requires three axes.
    "com.microsoft::BiasSplitGelu": [
        _outside_functions,
        SINGLE_OR_HALF,
        input_rank(3),
        _split_gelu_width,
        _never_empty,
    ],
    "com.microsoft::Attention": [SINGLE_OR_HALF],
    "com.microsoft::BiasGelu": [SINGLE_OR_HALF],
    "com.microsoft::FastGelu": [SINGLE_OR_HALF],
    "com.microsoft::GatherBlockQuantized": [],
    "com.microsoft::GroupNorm": _GROUP_NORM,
    "com.microsoft::GroupQueryAttention": [_in_half],
    "com.microsoft::MatMulNBits": [],
    "com.microsoft::MultiHeadAttention": [SINGLE_OR_HALF],
    # contrib_ops/cuda/diffusion/nhwc_conv.cc registers the types; the schema is that of images.
    "com.microsoft::NhwcConv": [
        _outside_functions,
        SINGLE_OR_HALF,
        input_rank(4),
        _constant_weight,
    ],
    "com.microsoft::SkipGroupNorm": _GROUP_NORM,
    "com.microsoft::SkipLayerNormalization": _SKIP_NORM,
    "com.microsoft::SkipSimplifiedLayerNormalization": _SKIP_NORM,
}
