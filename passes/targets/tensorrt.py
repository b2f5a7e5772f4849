"""What TensorRT's parser takes: docs/operators.md and onnxOpCheckers.cpp of onnx-tensorrt 10.15."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from graphopt import Builder, DataType, Node
from graphopt.toolkit import REDUCTIONS

from ..common.naming import listed, operator_of
from .limits import (
    SINGLE_OR_HALF,
    Limit,
    at_most_inputs,
    attribute_is,
    constant_input,
    input_rank,
    one_output,
)

_OPSETS = range(9, 25)
_MISSING = frozenset(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im
    Compress ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear ImageDecoder MatMulInteger
    MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional
    OptionalGetElement OptionalHasElement QLinearConv QLinearMatMul RegexFullMatch SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
    SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit Swish
    TfIdfVectorizer Unique""".split()
)
_TYPES = frozenset(
    DataType[name]
    for name in """DOUBLE FLOAT FLOAT16 BFLOAT16 FLOAT8E4M3FN FLOAT4E2M1 INT64 INT32 INT8 INT4 UINT8
    BOOL""".split()
)
_TAKE_UINT8 = ("Cast", "Identity", "Constant", "QuantizeLinear", "DequantizeLinear")


def _zero_at_zero(rw: Builder, node: Node) -> str | None:
    points = (rw.constant(value) for value in node.inputs[2:])
    is_shifted = any(point is not None and point.astype(float).any() for point in points)
    return f"{node.op_type} takes only zero points of 0" if is_shifted else None


_UNDILATED = attribute_is("dilations", 1)

# The limits of the operators that fusions write.
TENSORRT_OPERATORS: dict[str, Sequence[Limit]] = {
    "Attention": [
        input_rank(4),
        at_most_inputs(4, "Attention takes no key-value cache"),
        attribute_is("softcap"),
        attribute_is("softmax_precision"),
    ],
    "Mish": [SINGLE_OR_HALF],
    "RotaryEmbedding": [SINGLE_OR_HALF],
}
_SCREENED: dict[str, Sequence[Limit]] = {
    **TENSORRT_OPERATORS,
    **{name: [constant_input(1, "axes")] for name in REDUCTIONS},
    "AveragePool": [_UNDILATED],
    "CumSum": [constant_input(1, "axis")],
    "DequantizeLinear": [_zero_at_zero],
    "LayerNormalization": [one_output],
    "LpPool": [_UNDILATED],
    "MaxPool": [_UNDILATED, one_output],
    "QuantizeLinear": [_zero_at_zero],
    "Resize": [attribute_is("mode", "nearest", "linear", "cubic"), attribute_is("antialias", 0)],
    "ScatterND": [attribute_is("reduction", "none")],
    "TopK": [attribute_is("sorted", 1)],
}


def screen(rw: Builder) -> Iterator[str]:
    """Everything in the model that the parser would refuse, whoever wrote it."""
    if rw.opset not in _OPSETS:
        nearest = min(max(rw.opset, _OPSETS[0]), _OPSETS[-1])
        yield (
            f"TensorRT takes opsets {_OPSETS[0]} to {_OPSETS[-1]}, and the model has {rw.opset}; "
            f"add --opset {nearest}"
        )
    tops = [rw.model.graph, *(function.graph for function in rw.model.functions.values())]
    offenders = defaultdict(list)
    for node in (node for top in tops for graph in (top, *top.subgraphs()) for node in graph):
        if node.op_identifier() not in rw.model.functions:
            for reason in filter(None, _objections(rw, node)):
                offenders[reason].append(node)
    for reason, nodes in offenders.items():
        yield (
            f"TensorRT will refuse the model: {reason} ({listed(nodes)}); export it another way, "
            "cut it off with --outputs, or give TensorRT a plugin for it"
        )


def _objections(rw: Builder, node: Node) -> Iterator[str | None]:
    if node.domain or node.op_type in _MISSING:
        yield f"it has no {operator_of(node)}"
        return
    yield from (limit(rw, node) for limit in _SCREENED.get(node.op_type, ()))
    dtypes = {rw.shapes.dtype(value) for value in (*node.inputs, *node.outputs) if value}
    for dtype in sorted(filter(None, dtypes)):
        if dtype not in _TYPES or (dtype == DataType.UINT8 and node.op_type not in _TAKE_UINT8):
            yield f"{node.op_type} does not take the type {dtype.name.lower()}"
