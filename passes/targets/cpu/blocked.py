"""What ONNX Runtime's blocked (NCHWc) convolutions accept.

They are its fastest CPU kernels, and it uses them for 2-D float32 Convs with constant weights.
"""

from graphopt import Array, DataType, Decline, Node, Rewriter, Value
from graphopt.toolkit import operand, optional_operand

# The block is 16 channels with AVX-512 and on Arm, and 8 with AVX2.
BLOCK = 16
CHANNEL_ALIGNMENT = 4

TO_CHANNELS_FIRST = (0, 3, 1, 2)
TO_CHANNELS_LAST = (0, 2, 3, 1)


def require_blocked_kernels(rw: Rewriter) -> None:
    """Decline where a later phase is about to pick other kernels, or ONNX Runtime would."""
    if rw.options.int8 or rw.options.int4:
        raise Decline("quantized layers have kernels of their own")
    if rw.options.layout == "nhwc":
        raise Decline("the layout is to be NHWC")
    functions = (function.graph for function in rw.model.functions.values())
    if rw.graph is not rw.model.graph and all(rw.graph is not graph for graph in functions):
        raise Decline("a Conv in a body is not blocked, since its weight lies outside")


def weight_shape(rw: Rewriter, node: Node) -> tuple[int, ...]:
    """The shape of the weight, which must be a float32 constant. Its data stays unread."""
    require_blocked_kernels(rw)
    weight = rw.tensor(operand(node, 1))
    if weight is None or weight.dtype != DataType.FLOAT:
        raise Decline("the weight is not a float32 constant")
    return tuple(weight.shape.numpy())


def constant(rw: Rewriter, value: Value) -> Array:
    if (array := rw.constant(value)) is None:
        raise Decline("a weight or bias is not constant")
    return array


def bias_of(rw: Rewriter, node: Node) -> Array | None:
    bias = optional_operand(node, 2)
    return None if bias is None else constant(rw, bias)


def is_blocked(outputs: int, inputs_per_group: int, groups: int = 1) -> bool:
    """Whether a Conv with these channel counts gets a blocked kernel."""
    if groups == 1:
        return inputs_per_group % CHANNEL_ALIGNMENT == 0 or inputs_per_group < BLOCK
    if inputs_per_group == 1 and outputs == groups:
        return outputs % CHANNEL_ALIGNMENT == 0
    return inputs_per_group % BLOCK == 0 and outputs // groups % BLOCK == 0


def is_dense(rw: Rewriter, conv: Node) -> bool:
    """Whether the Conv has one group, and neither strides nor dilations."""
    steps = [*rw.attribute(conv, "strides", ()), *rw.attribute(conv, "dilations", ())]
    return rw.attribute(conv, "group") == 1 and all(step == 1 for step in steps)


def spread_along_width(rw: Rewriter, groups: Value, pixels: int) -> Value:
    """Turn [N, pixels * channels, H, W] into [N, H, W * pixels, channels].

    ONNX Runtime merges the Transpose into its copy out of the blocked layout, so this is free. It
    would turn a Concat of the sizes into a target with -1, which an empty batch cannot take.
    """
    last = rw.op.Transpose(groups, perm=TO_CHANNELS_LAST)
    wider = rw.op.Mul(rw.op.Shape(last), [1, 1, pixels, 1])
    return rw.op.Reshape(last, rw.op.Div(wider, [1, 1, 1, pixels]))
