"""Families of operators that the same identities hold for."""

ORT_DOMAIN = "com.microsoft"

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
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Xor"),
    *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)

REDUCTIONS = (
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSumSquare"),
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ArgMax", "ArgMin"),
)

# The same elements in the same order, under another shape.
VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
