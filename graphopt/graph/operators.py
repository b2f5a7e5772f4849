"""Families of operators and types that the same things hold for. Passes use these lists too."""

from onnx_ir import DataType

ORT_DOMAIN = "com.microsoft"

FLOATS = (DataType.FLOAT16, DataType.FLOAT, DataType.DOUBLE)
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
COMMUTATIVE = ("Add", "And", "Equal", "Max", "Min", "Mul", "Or", "Sum", "Xor")
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")

# Elementwise in the first input. Any others are scalars.
UNARY = (
    *("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Clip", "Cast", "Identity"),
    *("Exp", "Log", "Sqrt", "Reciprocal", "Erf", "IsInf", "IsNaN", "Not", "BitwiseNot"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
    *("Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Celu", "Selu", "Gelu", "Mish", "Shrink"),
    *("Sigmoid", "HardSigmoid", "Swish", "HardSwish", "Tanh", "Softplus", "Softsign"),
)
# Elementwise in all inputs, which broadcast against each other.
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Mean", "Sum", "Where"),
    *(*COMPARISONS, "And", "Or", "Xor", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)
ELEMENTWISE = (*UNARY, *BROADCASTING)
REDUCTIONS = (
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSumSquare"),
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ArgMax", "ArgMin"),
)
# The same elements in the same order, under another shape.
VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
# Each element of the output is an element of the first input, or of any for Concat.
MOVES = (
    *(*VIEWS, "Identity", "Transpose", "Expand", "Tile", "Slice", "Split", "Concat"),
    *("Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth"),
)
