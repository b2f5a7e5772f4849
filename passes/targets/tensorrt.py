"""What TensorRT's parser takes: docs/operators.md and onnxOpCheckers.cpp of onnx-tensorrt 10.15."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from graphopt import (
    Builder,
    DataType,
    Node,
    Pass,
    Phase,
    Replacement,
    Rewriter,
    Value,
    op,
    rule,
    value,
)
from graphopt.toolkit import REARRANGEMENTS, REDUCTIONS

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
_TAKE_UINT8 = ("Cast", "Identity", "Constant")
_COORDINATES = "half_pixel pytorch_half_pixel align_corners asymmetric tf_half_pixel_for_nn".split()
_HALVES, _DEPTHS = (DataType.FLOAT16, DataType.BFLOAT16), range(16, 257, 8)
_BLOCKS = (64, 128)
_TOO_MANY_FOR_TOP_K = 3840


def _zero_at_zero(rw: Builder, node: Node) -> str | None:
    points = (rw.constant(value) for value in node.inputs[2:])
    is_shifted = any(point is not None and point.astype(float).any() for point in points)
    return f"{node.op_type} takes only zero points of 0" if is_shifted else None


def _positive_scales(rw: Builder, node: Node) -> str | None:
    scales = rw.constant(node.inputs[1])
    return None if scales is None or (scales > 0).all() else f"{node.op_type} needs scales above 0"


def _known_blocks(rw: Builder, node: Node) -> str | None:
    """It takes the block from the shapes, whatever `block_size` says."""
    data, scales = (rw.shapes.shape(each) for each in node.inputs[:2] if each)
    if not node.attributes.get_int("block_size") or data is None or scales is None:
        return None
    axis = node.attributes.get_int("axis", 1)
    fits = any(data[axis] == scales[axis] * block for block in _BLOCKS)
    return None if fits else f"{node.op_type} takes only whole blocks of 64 or 128"


def _few_enough(rw: Builder, top_k: Node) -> str | None:
    counts = rw.constant(top_k.inputs[1]) if len(top_k.inputs) > 1 else None
    is_many = counts is not None and counts.max(initial=0) >= _TOO_MANY_FOR_TOP_K
    return f"TopK takes a k below {_TOO_MANY_FOR_TOP_K}" if is_many else None


def _has_a_fused_kernel(rw: Builder, attention: Node) -> str | None:
    """Where no kernel fits, the builder fails rather than take the node apart."""
    query = attention.inputs[0]
    will_be_half = isinstance(rw, Rewriter) and rw.options.float16
    if query is None or not (will_be_half or rw.shapes.dtype(query) in _HALVES):
        return "Attention builds only in half precision"
    depth = (rw.shapes.shape(query) or [None])[-1]
    return None if depth in _DEPTHS else "Attention needs heads of 16 to 256, in steps of 8"


_QUANTIZER = [_zero_at_zero, _positive_scales, _known_blocks]
_UNDILATED = attribute_is("dilations", 1)

# The limits of the operators that passes write.
TENSORRT_OPERATORS: dict[str, Sequence[Limit]] = {
    "Attention": [
        input_rank(4),
        at_most_inputs(4, "Attention takes no key-value cache"),
        attribute_is("softcap"),
        attribute_is("softmax_precision"),
        _has_a_fused_kernel,
    ],
    "DequantizeLinear": _QUANTIZER,
    "Mish": [SINGLE_OR_HALF],
    "RotaryEmbedding": [SINGLE_OR_HALF],
}
_SCREENED: dict[str, Sequence[Limit]] = {
    **TENSORRT_OPERATORS,
    **{name: [constant_input(1, "axes")] for name in REDUCTIONS},
    "AveragePool": [_UNDILATED],
    "CumSum": [constant_input(1, "axis")],
    "GridSample": [input_rank(4)],
    "LayerNormalization": [one_output],
    "LpPool": [_UNDILATED],
    "MaxPool": [_UNDILATED, one_output],
    "QuantizeLinear": _QUANTIZER,
    "Resize": [
        attribute_is("mode", "nearest", "linear", "cubic"),
        attribute_is("antialias", 0),
        attribute_is("keep_aspect_ratio_policy", "stretch"),
        attribute_is("coordinate_transformation_mode", *_COORDINATES),
    ],
    "ScatterND": [attribute_is("reduction", "none")],
    "TopK": [attribute_is("sorted", 1), _few_enough],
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


_MOVED_BYTES = op(*REARRANGEMENTS, "Gather", "Slice")(
    value("x", dtype=DataType.UINT8), ..., name="move"
)


@rule(op.Cast(_MOVED_BYTES, name="cast"))
def cast_before_moving(rw: Rewriter, x: Value, move: Node, cast: Node) -> Replacement:
    return rw.copy(move, rw.copy(cast, x).outputs[0]).outputs


CAST_BYTES_FIRST = Pass(
    "cast-bytes-first",
    [cast_before_moving],
    description="Cast uint8 before it is rearranged, since TensorRT can do nothing else with it",
    phase=Phase.LAYOUT,
)
