"""Every version of a standard operator, with the step up to it and the step down from it.

A version that is not listed cannot be crossed, so read its specification before adding it.
"""

from typing import NamedTuple

import onnx_ir as ir

from graphopt.graph.builder import Builder
from graphopt.opset import lowering as down
from graphopt.opset import raising as up
from graphopt.opset.decompositions import quantization, sampling
from graphopt.opset.decompositions.einsum import einsum
from graphopt.opset.decompositions.scatter import reducing_scatter
from graphopt.opset.decompositions.standard import function_body
from graphopt.opset.step import Step

ML = "ai.onnx.ml"


def _stays(rw: Builder, node: ir.Node) -> None:
    return None


class Version(NamedTuple):
    up: Step = _stays
    down: Step = _stays


_REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSumSquare"""
_SOFTMAXES = "Hardmax LogSoftmax Softmax"
_OF_ANY_TYPE = "Constant Identity If Loop Pad Reshape Scan Shape Size"
_ALSO_OF_ANY_TYPE = f"{_OF_ANY_TYPE} ConstantOfShape Flatten Squeeze Transpose Unsqueeze"

# These versions differ from the one before in types, in wording, or in attributes and operands
# that can be left out to get the old meaning. Models go no lower than 11, so up to there it is
# enough that an old node keeps its meaning.
_COMPATIBLE = {
    8: "Max MaxPool Mean Min Sum",
    9: "Cast Constant Flatten Gemm Greater Less MatMul PRelu",
    10: "AveragePool MaxPool",
    11: f"""ArgMax ArgMin AveragePool Compress Concat Constant Conv ConvTranspose DepthToSpace Equal
        Flatten Gather Gemm If Loop LpPool MaxPool MaxUnpool NonMaxSuppression OneHot ReduceSum Scan
        Slice Split Squeeze TopK Unsqueeze {_REDUCTIONS} {_SOFTMAXES}""",
    12: "ArgMax ArgMin GatherND MaxPool ReduceMax ReduceMin",
    13: f"""Abs Add ArgMax ArgMin Cast Ceil Clip Concat Constant DepthToSpace Div Dropout Equal Erf
        Exp Expand Flatten Floor Gather GatherElements GatherND Gemm Greater Identity If IsNaN LRN
        Less Log Loop MatMul Max Mean MeanVarianceNormalization Min Mod Mul Neg
        NegativeLogLikelihoodLoss NonZero Pow Reciprocal Relu Reshape ScatterElements ScatterND
        Shape Sigmoid Sign Size Slice SoftmaxCrossEntropyLoss SpaceToDepth Sqrt Sub Sum Tanh Tile
        Transpose {_REDUCTIONS}""",
    14: "CumSum GRU Identity LSTM RNN",
    15: "BatchNormalization Pow",
    16: "GreaterOrEqual Identity If LeakyRelu LessOrEqual Loop PRelu Scan Where",
    18: "OptionalGetElement",
    19: "Cast CastLike Constant Equal Identity If Loop Reshape Scan Shape Size",
    20: "ConstantOfShape IsInf IsNaN",
    21: f"Cast CastLike QLinearMatMul {_ALSO_OF_ANY_TYPE}",
    22: """Acos Acosh Asin Asinh Atan Atanh Bernoulli Conv ConvTranspose Cos Cosh DeformConv Det
        Dropout Elu EyeLike GRU GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid
        HardSwish InstanceNormalization LSTM LpNormalization MaxRoiPool MaxUnpool Mish Multinomial
        NegativeLogLikelihoodLoss RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike
        RoiAlign Round Selu Sin Sinh Softplus Softsign Tan ThresholdedRelu""",
    23: f"Cast CastLike {_ALSO_OF_ANY_TYPE}",
    24: f"DequantizeLinear QuantizeLinear SplitToSequence TopK {_ALSO_OF_ANY_TYPE}",
    25: f"Cast CastLike QuantizeLinear {_ALSO_OF_ANY_TYPE}",
    27: "Range",
    28: """Cast Celu Compress DepthToSpace DequantizeLinear Einsum OneHot Optional
        OptionalGetElement OptionalHasElement QuantizeLinear ReduceLogSum ReduceLogSumExp
        ReverseSequence Unique""",
    29: "CausalConvWithState LinearAttention",
}

_CHANGED: dict[tuple[int, str], Version] = {
    (9, "BatchNormalization"): Version(up.batch_norm_9),
    (9, "Scan"): Version(up.refused("Scan no longer has a batch axis")),
    (9, "Upsample"): Version(up.to_inputs),
    (10, "Dropout"): Version(down.idle_dropout),
    (10, "Slice"): Version(up.to_inputs),
    (10, "TopK"): Version(up.top_k_10),
    (10, "Upsample"): Version(up.upsample_10),
    (11, "Clip"): Version(up.to_inputs),
    (11, "Pad"): Version(up.pad_11),
    (11, "Resize"): Version(up.resize_11),
    (11, "Scatter"): Version(up.scatter_11),
    (12, "Clip"): Version(down=down.integer_clip),
    (12, "Constant"): Version(down=down.constant_as_tensor),
    (12, "Dropout"): Version(down.idle_dropout, down.idle_dropout),
    (12, "Max Min"): Version(down=down.integer_extreme),
    (12, "Pow"): Version(down=down.mixed_power),
    (13, "DequantizeLinear"): Version(down=quantization.dequantize_per_tensor),
    (13, "Pad"): Version(down=down.in_int32),
    (13, "QuantizeLinear"): Version(down=quantization.quantize_per_tensor),
    (13, "ReduceSum"): Version(up.to_inputs, down.reduction_over_no_axes),
    (13, "Resize"): Version(up.resize_13, down.resize_with_all_operands),
    (13, _SOFTMAXES): Version(up.softmax_13, down.along_last_axis),
    (13, "Split"): Version(up.to_inputs, down.split_as_slices),
    (13, "Squeeze Unsqueeze"): Version(up.to_inputs),
    (14, "Add Div Mul Sub"): Version(down=down.in_int32),
    (14, "BatchNormalization"): Version(up.batch_norm_14, up.batch_norm_14),
    (14, "Relu"): Version(down=down.integer_relu),
    (14, "Reshape"): Version(up.reshape_14, down.reshape_without_allowzero),
    (15, "Shape"): Version(down=down.part_of_shape),
    (16, "RoiAlign"): Version(up.roi_align_16, sampling.roi_align_without_shift),
    (16, "ScatterElements ScatterND"): Version(down=reducing_scatter("add", "mul")),
    (18, "LpPool"): Version(down=down.pool_in_floor_mode),
    (18, "OptionalHasElement"): Version(down=down.has_element),
    (18, "Pad"): Version(down=down.pad_on_all_axes),
    (18, _REDUCTIONS): Version(up.to_inputs, down.reduction_over_no_axes),
    (18, "Resize"): Version(down=down.resize_on_all_axes),
    (18, "ScatterElements ScatterND"): Version(down=reducing_scatter("max", "min")),
    (18, "Split"): Version(up.split_18, down.uneven_split),
    (19, "AveragePool"): Version(down=down.average_pool_19),
    (19, "DequantizeLinear QuantizeLinear"): Version(down=quantization.in_float32),
    (19, "Pad"): Version(down=down.wrapping_pad),
    (19, "Resize"): Version(
        down=down.without("coordinate_transformation_mode", "half_pixel_symmetric")
    ),
    (20, "DFT"): Version(up.dft_20, down.dft_20),
    (20, "GridSample"): Version(up.grid_sample_20, sampling.grid_sample_in_a_plane),
    (20, "ReduceMax ReduceMin"): Version(down=down.boolean_extreme),
    (21, "DequantizeLinear"): Version(up.dequantize_21, quantization.dequantize_without_blocks),
    (21, "GroupNormalization"): Version(up.group_norm_21, up.refused("it scales by group there")),
    (21, "QuantizeLinear"): Version(down=quantization.quantize_without_blocks),
    (22, "AveragePool LpPool MaxPool"): Version(down=down.pool_without_dropped_window),
    (23, "DequantizeLinear"): Version(down=quantization.dequantize_in_type_of_scale),
    (23, "QuantizeLinear"): Version(down=quantization.quantize_in_type_of_scale),
    (24, "Attention"): Version(down=down.attention_24),
    (24, "Cast CastLike"): Version(up.cast_24, up.cast_24),
    (25, "Attention"): Version(down=down.expanded_if_set("left_window_size", "right_window_size")),
    (25, "DequantizeLinear"): Version(down=quantization.dequantize_whole_bytes),
    (28, "BitShift"): Version(down=down.bounded_shift),
    (28, "Mod"): Version(down=down.floored_modulo),
    (28, "SpaceToDepth"): Version(down=down.expanded_if_set("mode")),
    (29, "GatherND"): Version(down=down.indices_29),
    (29, "Gemm"): Version(down=down.gemm_of_matrices),
    (29, "HammingWindow"): Version(up.hamming_window_29, function_body),
    (29, "MeanVarianceNormalization"): Version(down=function_body),
    (29, "ScatterElements"): Version(down=down.without("reduction", "mean")),
    (29, "ScatterND"): Version(down=down.indices_29),
}

# The first versions of the operators that can be decomposed.
_NEW: dict[tuple[int, str], Step] = {
    (12, "Celu GreaterOrEqual LessOrEqual"): function_body,
    (12, "Einsum"): einsum,
    (12, "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"): function_body,
    (14, "HardSwish"): function_body,
    (14, "Trilu"): down.trilu,
    (15, "CastLike"): function_body,
    (16, "GridSample"): sampling.grid_sample,
    (17, "BlackmanWindow HammingWindow HannWindow"): function_body,
    (17, "LayerNormalization"): down.layer_norm,
    (18, "CenterCropPad Mish"): function_body,
    (18, "GroupNormalization"): down.group_norm_by_group,
    (20, "AffineGrid Gelu"): function_body,
    (23, "Attention RMSNormalization RotaryEmbedding"): function_body,
    (24, "Swish"): function_body,
    (28, "SwiGLU"): function_body,
    (29, "GeGLU"): function_body,
}

_TREES = "TreeEnsembleClassifier TreeEnsembleRegressor"
_MACHINE_LEARNING = {
    (2, "LabelEncoder"): Version(*[up.refused("its tables have changed")] * 2),
    (3, _TREES): Version(),
    (4, "LabelEncoder"): Version(down=down.label_encoder_4),
    (5, _TREES): Version(up.refused("the operator is deprecated there")),
}

_STANDARD = (
    {key: Version() for key in _COMPATIBLE.items()}
    | {key: Version(down=step) for key, step in _NEW.items()}
    | _CHANGED
)

TABLE: dict[tuple[str, str, int], Version] = {
    (domain, op_type, opset): version
    for domain, rows in (("", _STANDARD), (ML, _MACHINE_LEARNING))
    for (opset, op_types), version in rows.items()
    for op_type in op_types.split()
}
