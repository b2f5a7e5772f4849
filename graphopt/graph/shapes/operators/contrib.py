"""ONNX Runtime's own operators."""

import onnx_ir as ir

from graphopt.graph.operators import ORT_DOMAIN
from graphopt.graph.shapes.facts import UNKNOWN, Facts, Shape
from graphopt.graph.shapes.operators.call import Call, Underivable, known, rule
from graphopt.graph.shapes.operators.elementwise import broadcast_shapes
from graphopt.graph.shapes.operators.linear import gemm_shape, matmul_shape
from graphopt.graph.shapes.operators.spatial import convolved, pooled


@rule(
    """BiasAdd BiasGelu BiasSoftmax FastGelu Gelu GroupNorm QLinearLeakyRelu QLinearSigmoid
    QLinearSoftmax QuickGelu RotaryEmbedding""",
    ORT_DOMAIN,
)
@rule("SimplifiedLayerNormalization")
def same_shape(call: Call) -> Facts:
    return call.result(call.input(0).shape)


@rule("SkipGroupNorm", ORT_DOMAIN)
def skip_group_norm(call: Call) -> list[Facts]:
    return [call.result(call.input(0).shape)] * 2


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", ORT_DOMAIN)
def skip_layer_norm(call: Call) -> list[Facts]:
    output = call.result(call.input(0).shape)
    return [output, UNKNOWN, UNKNOWN, output]


@rule("EmbedLayerNormalization", ORT_DOMAIN)
def embed_layer_norm(call: Call) -> list[Facts]:
    output = Facts(call.input(2).dtype, (*call.shape(0), call.shape(2)[1]))
    return [output, Facts(ir.DataType.INT32, call.shape(0)[:1]), output]


@rule("BiasSplitGelu", ORT_DOMAIN)
def bias_split_gelu(call: Call) -> Facts:
    *leading, width = call.shape(0)
    return call.result([*leading, width // 2])


@rule("NhwcConv", ORT_DOMAIN)
def nhwc_conv(call: Call) -> Facts:
    return call.result(convolved(call, call.shape(1), channels_last=True, kernel_start=1))


@rule("NhwcFusedConv", ORT_DOMAIN)
def nhwc_fused_conv(call: Call) -> Facts:
    return call.result(convolved(call, call.shape(1), channels_last=True))


@rule("NhwcMaxPool", ORT_DOMAIN)
def nhwc_max_pool(call: Call) -> Facts:
    return call.result(pooled(call, channels_last=True))


@rule("QLinearAveragePool", ORT_DOMAIN)
def quantized_pool(call: Call) -> Facts:
    return call.result(pooled(call, channels_last=bool(call.attribute("channels_last"))))


@rule("QLinearGlobalAveragePool", ORT_DOMAIN)
def quantized_global_pool(call: Call) -> Facts:
    source = call.shape(0)
    ones = [1] * (len(source) - 2)
    if call.attribute("channels_last"):
        return call.result([source[0], *ones, source[-1]])
    return call.result([*source[:2], *ones])


@rule("QLinearAdd QLinearMul", ORT_DOMAIN)
def quantized_binary(call: Call) -> Facts:
    return call.result(broadcast_shapes([call.shape(0), call.shape(3)]))


@rule("QGemm", ORT_DOMAIN)
def quantized_gemm(call: Call) -> Facts:
    dtype = known(call.input(8).dtype) if call.has(8) else ir.DataType.FLOAT
    return call.result(gemm_shape(call, 3), dtype=dtype)


@rule("DynamicQuantizeMatMul MatMulIntegerToFloat", ORT_DOMAIN)
def matmul_to_float(call: Call) -> Facts:
    return Facts(call.input(2).dtype, matmul_shape(call.input(0).shape, call.input(1).shape))


@rule("MatMulNBits", ORT_DOMAIN)
def matmul_n_bits(call: Call) -> Facts:
    return call.result([*call.shape(0)[:-1], call.attribute("N")])


@rule("GatherBlockQuantized", ORT_DOMAIN)
def gather_block_quantized(call: Call) -> Facts:
    table, axis = list(call.shape(0)), call.attribute("gather_axis", 0)
    if call.input(0).dtype == ir.DataType.UINT8:
        table[-1] = table[-1] * (8 // call.attribute("bits", 4))
    axis %= len(table)
    return Facts(call.input(2).dtype, (*table[:axis], *call.shape(1), *table[axis + 1 :]))


@rule("FusedMatMul", ORT_DOMAIN)
def fused_matmul(call: Call) -> Facts:
    def operand(index: int, name: str) -> Shape:
        shape = call.shape(index)
        if call.attribute(f"transBatch{name}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        return shape[:-2] + shape[-2:][::-1] if call.attribute(f"trans{name}") else shape

    return call.result(matmul_shape(operand(0, "A"), operand(1, "B")))


@rule("Attention", ORT_DOMAIN)
def attention(call: Call) -> Facts:
    widths = call.attribute("qkv_hidden_sizes")
    return call.result([*call.shape(0)[:2], widths[2] if widths else call.shape(1)[1] // 3])


@rule("MultiHeadAttention", ORT_DOMAIN)
def multi_head_attention(call: Call) -> Facts:
    query = call.shape(0)
    if len(query) == 5:
        return call.result([*query[:2], query[2] * query[4]])
    value = call.shape(2) if call.has(2) else query
    return call.result([*query[:2], value[2] if len(value) == 3 else value[1] * value[3]])


@rule("GroupQueryAttention", ORT_DOMAIN)
def group_query_attention(call: Call) -> Facts:
    if call.has(1):
        return call.result(call.shape(0))
    *leading, width = call.shape(0)
    heads, shared_heads = call.attribute("num_heads"), call.attribute("kv_num_heads")
    if not heads or not shared_heads:
        raise Underivable
    return call.result([*leading, width // (heads + 2 * shared_heads) * heads])
