"""Right rewrites, each with small and realistic ways to get it wrong.

A family gives the inputs, the old nodes and right new nodes. A mutant is the right nodes with one
piece of text changed. Names that are not inputs stand for constants: `k2` is the float 2, `k0p5`
0.5 and `km1` -1; `i2` is the integer 2, `v0_m1` the integer list [0, -1], and `w3x4` a seeded
weight of that shape (`w3x4b` another, `p3` a positive one).
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    name: str
    inputs: str
    old: str
    new: str
    mutations: tuple[str, ...]
    opset: int = 18


def family(name, inputs, old, new, *mutations, opset=18):
    return Family(name, inputs, old, new, mutations, opset)


BN = "y = BatchNormalization<epsilon = 0.001>(c, w4, w4b, w4c, p4)"
FOLDED = """e = Add(p4, k0p001) d = Sqrt(e) f = Div(w4, d) g = Reshape(f, v4_1_1_1)
    u = Mul(w4x2x3x3, g) s = Sub(w4d, w4c) t = Mul(s, f) b = Add(t, w4b)"""
NORM = """m = ReduceMean(x, vm1) c = Sub(x, m) q = Pow(c, k2) v = ReduceMean(q, vm1)
    e = Add(v, k0p00001) d = Sqrt(e) n = Div(c, d) s = Mul(n, w8) y = Add(s, w8b)"""
SCORES = "t = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, t)"

FAMILIES = [
    family(
        "conv_batch_norm",
        "float[N,4,H,W] x",
        f"c = Conv<group = 2, pads = [1, 1, 1, 1]>(x, w4x2x3x3, w4d) {BN}",
        f"{FOLDED} y = Conv<group = 2, pads = [1, 1, 1, 1]>(x, u, b)",
        "k0p001 -> k0p00001",
        "Sqrt(e) -> Identity(e)",
        "Sub(w4d, w4c) -> Add(w4d, w4c)",
        "Sub(w4d, w4c) -> Neg(w4c)",
        "Mul(s, f) -> Identity(s)",
        "Add(t, w4b) -> Identity(t)",
        "[1, 1, 1, 1] -> [0, 0, 2, 2]",
        "[1, 1, 1, 1] -> [0, 0, 0, 0]",
        "Div(w4, d) -> Mul(w4, d)",
        "(x, u, b) -> (x, u)",
    ),
    family(
        "scale_before_padded_conv",
        "float[N,2,H,W] x",
        "s = Mul(x, k1p5) y = Conv<pads = [1, 1, 1, 1]>(s, w3x2x3x3, w3)",
        "u = Mul(w3x2x3x3, k1p5) y = Conv<pads = [1, 1, 1, 1]>(x, u, w3)",
        "k1p5 -> k1p5001",
        "y = Conv<pads = [1, 1, 1, 1]>(x, u, w3) -> b = Mul(w3, k1p5) "
        "y = Conv<pads = [1, 1, 1, 1]>(x, u, b)",
        "Mul(w3x2x3x3, k1p5) -> Div(w3x2x3x3, k1p5)",
        "u = Mul(w3x2x3x3, k1p5) -> r = Transpose<perm = [0, 1, 3, 2]>(w3x2x3x3) u = Mul(r, k1p5)",
        "u = Mul(w3x2x3x3, k1p5) -> a = Mul(w3x2x3x3, k1p5) h = Cast<to = 10>(a) "
        "u = Cast<to = 1>(h)",
    ),
    family(
        "pad_into_conv",
        "float[N,2,L] x",
        "p = Pad(x, v0_0_1_0_0_2) y = Conv<strides = [2]>(p, w2x2x3)",
        "y = Conv<strides = [2], pads = [1, 2]>(x, w2x2x3)",
        "[1, 2] -> [2, 1]",
        "[1, 2] -> [1, 1]",
        "strides = [2] -> strides = [1]",
        'pads = [1, 2] -> auto_pad = "SAME_UPPER"',
    ),
    family(
        "pad_before_pools",
        "float[N,2,6] x",
        "p = Pad(x, v0_0_1_0_0_1) y = AveragePool<kernel_shape = [3]>(p) "
        "q = Pad(x, v0_0_1_0_0_1, km0p5) z = MaxPool<kernel_shape = [3]>(q)",
        "y = AveragePool<kernel_shape = [3], pads = [1, 1], count_include_pad = 1>(x) "
        "p = Pad(x, v0_0_1_0_0_1, km0p5) z = MaxPool<kernel_shape = [3]>(p)",
        "count_include_pad = 1 -> count_include_pad = 0",
        "MaxPool<kernel_shape = [3]>(p) -> MaxPool<kernel_shape = [3], pads = [1, 1]>(x)",
        'Pad(x -> Pad<mode = "edge">(x',
        'Pad(x -> Pad<mode = "reflect">(x',
    ),
    family(
        "gemm",
        "float[N,4] x",
        "t = Transpose(w4x4) m = MatMul(x, t) h = Mul(m, k0p5) y = Add(h, w4)",
        "y = Gemm<alpha = 0.5, transB = 1>(x, w4x4, w4)",
        "transB = 1 -> transB = 0",
        "alpha = 0.5 -> alpha = 1.0",
        "alpha = 0.5 -> alpha = 0.5, beta = 0.5",
        "w4x4, w4) -> w4x4)",
        "alpha = 0.5 -> alpha = 0.50005",
    ),
    family(
        "matmul_chain",
        "float[B,T,4] x",
        "a = MatMul(x, w4x4) b = Add(a, w4) y = MatMul(b, w4x4b)",
        "u = MatMul(w4x4, w4x4b) c = MatMul(w4, w4x4b) m = MatMul(x, u) y = Add(m, c)",
        "MatMul(w4x4, w4x4b) -> MatMul(w4x4b, w4x4)",
        "MatMul(w4x4, w4x4b) -> Mul(w4x4, w4x4b)",
        "Add(m, c) -> Add(m, w4)",
        "MatMul(w4, w4x4b) -> MatMul(w4x4b, w4)",
    ),
    family(
        "layer_norm",
        "float[B,8,8] x",
        NORM,
        "y = LayerNormalization<axis = -1, epsilon = 1e-5>(x, w8, w8b)",
        "1e-5 -> 1e-12",
        "1e-5 -> 1e-6",
        "1e-5 -> 1.1e-5",
        "axis = -1 -> axis = -2",
        "w8, w8b -> w8b, w8",
        "w8, w8b -> w8",
    ),
    family(
        "variance",
        "float[B,8] x",
        NORM,
        NORM.replace("Pow(c, k2)", "Mul(c, c)").replace(
            "n = Div(c, d)", "r = Reciprocal(d) n = Mul(c, r)"
        ),
        "Mul(c, c) -> Mul(x, x)",
        "Mul(c, c) -> Abs(c)",
        "e = Add(v, k0p00001) d = Sqrt(e) -> e = Sqrt(v) d = Add(e, k0p00001)",
        "Add(v, k0p00001) -> Max(v, k0p00001)",
        "Add(v, k0p00001) -> Identity(v)",
        "v = ReduceMean(q, vm1) -> a = ReduceSum(q, vm1) v = Div(a, k7)",
        "Mul(c, r) -> Mul(x, r)",
    ),
    family(
        "rms_norm",
        "float[B,T,8] x",
        "q = Mul(x, x) v = ReduceMean(q, vm1) e = Add(v, k0p000001) d = Sqrt(e) n = Div(x, d) "
        "y = Mul(n, w8)",
        "y = RMSNormalization<axis = -1, epsilon = 1e-6>(x, w8)",
        "1e-6 -> 1e-5",
        "RMSNormalization -> LayerNormalization",
        "axis = -1 -> axis = 1",
        "y = RMSNormalization<axis = -1, epsilon = 1e-6>(x, w8) -> g = Add(w8, k1) "
        "y = RMSNormalization<epsilon = 1e-6>(x, g)",
        opset=23,
    ),
    family(
        "group_norm",
        "float[N,4,H,3] x",
        "g = Reshape(x, v0_2_m1) n = InstanceNormalization(g, p2, w2) s = Shape(x) "
        "y = Reshape(n, s)",
        "a = Gather(p2, v0_0_1_1) b = Gather(w2, v0_0_1_1) g = Reshape(x, v0_2_m1) "
        "o = Div(p2, p2) l = Sub(o, o) n = InstanceNormalization<epsilon = 1e-5>(g, o, l) "
        "s = Shape(x) r = Reshape(n, s) c = Reshape(a, v4_1_1) d = Reshape(b, v4_1_1) "
        "m = Mul(r, c) y = Add(m, d)",
        "Gather(p2, v0_0_1_1) -> Gather(p2, v0_1_0_1)",
        "Gather(w2, v0_0_1_1) -> Gather(w2, v0_1_0_1)",
        "1e-5 -> 1e-6",
        "Mul(r, c) -> Identity(r)",
        "m = Mul(r, c) y = Add(m, d) -> m = Add(r, d) y = Mul(m, c)",
    ),
    family(
        "gelu",
        "float[N,16] x",
        "d = Div(x, k1p4142135) e = Erf(d) a = Add(e, k1) m = Mul(x, a) y = Mul(m, k0p5)",
        'y = Gelu<approximate = "none">(x)',
        '"none" -> "tanh"',
        'Gelu<approximate = "none"> -> Relu',
        'y = Gelu<approximate = "none">(x) -> m = Mul(x, k1p702) s = Sigmoid(m) y = Mul(x, s)',
        'Gelu<approximate = "none"> -> HardSwish',
        opset=20,
    ),
    family(
        "hard_swish",
        "float[N,16] x",
        "a = Add(x, k3) c = Clip(a, k0, k6) m = Mul(x, c) y = Div(m, k6)",
        "h = HardSigmoid<alpha = 0.16666667, beta = 0.5>(x) y = Mul(x, h)",
        "alpha = 0.16666667 -> alpha = 0.2",
        "alpha = 0.16666667 -> alpha = 0.1667",
        "beta = 0.5 -> beta = 0.501",
        "HardSigmoid<alpha = 0.16666667, beta = 0.5> -> Sigmoid",
    ),
    family(
        "clips",
        "float[N,16] x",
        "r = Relu(x) y = Min(r, k6) a = Max(x, km50) z = Min(a, k50)",
        "y = Clip(x, k0, k6) z = Clip(x, km50, k50)",
        "Clip(x, k0, k6) -> Relu(x)",
        "Clip(x, k0, k6) -> Min(x, k6)",
        "Clip(x, km50, k50) -> Identity(x)",
        "Clip(x, km50, k50) -> Max(x, km50)",
        "k0, k6 -> k0p0001, k6",
    ),
    family(
        "leaky_relu",
        "float[N,8] x",
        "p = Greater(x, k0) s = Mul(x, k0p1) y = Where(p, x, s)",
        "y = LeakyRelu<alpha = 0.1>(x)",
        "LeakyRelu<alpha = 0.1> -> LeakyRelu",
        "LeakyRelu<alpha = 0.1> -> Identity",
        "LeakyRelu<alpha = 0.1> -> Elu<alpha = 0.1>",
        "LeakyRelu<alpha = 0.1> -> Relu",
    ),
    family(
        "softmax",
        "float[B,4,4] x",
        "m = ReduceMax(x, vm1) c = Sub(x, m) e = Exp(c) s = ReduceSum(e, vm1) y = Div(e, s)",
        "y = Softmax<axis = -1>(x)",
        "axis = -1 -> axis = 1",
        "axis = -1 -> axis = 0",
        "Softmax -> LogSoftmax",
        "y = Softmax<axis = -1>(x) -> e = Exp(x) s = ReduceSum(e, vm1) y = Div(e, s)",
    ),
    family(
        "attention",
        "float[B,T,4] q, float[B,T,4] k, float[B,T,4] v, bool[B,T,T] open",
        f"{SCORES} d = Div(s, k2) m = Where(open, d, km1e38) p = Softmax(m) y = MatMul(p, v)",
        "h = Mul(q, k0p5) t = Transpose<perm = [0, 2, 1]>(k) s = MatMul(h, t) "
        "b = Where(open, k0, km1e38) m = Add(s, b) p = Softmax(m) y = MatMul(p, v)",
        "k0p5 -> k0p25",
        "km1e38 -> km10000",
        "Softmax(m) -> Softmax<axis = 1>(m)",
        "Add(s, b) -> Identity(s)",
        "MatMul(p, v) -> MatMul(p, k)",
        "b = Where(open -> o = Transpose<perm = [0, 2, 1]>(open) b = Where(o",
        "p = Softmax(m) -> a = Softmax(m) p = Where(open, a, k0)",
        "Where(open, k0, km1e38) -> Where(open, km1e38, k0)",
    ),
    family(
        "rotary",
        "float[B,T,4] x, float[T,4] cos, float[T,4] sin",
        "a = Slice(x, v0, v2, vm1) b = Slice(x, v2, v4, vm1) n = Neg(b) "
        "r = Concat<axis = -1>(n, a) "
        "c = Mul(x, cos) s = Mul(r, sin) y = Add(c, s)",
        "g = Gather<axis = 2>(x, v2_3_0_1) f = Cast<to = 1>(vm1_m1_1_1) r = Mul(g, f) "
        "c = Mul(x, cos) s = Mul(r, sin) y = Add(s, c)",
        "v2_3_0_1 -> v1_0_3_2",
        "vm1_m1_1_1 -> v1_1_m1_m1",
        "Mul(r, sin) -> Mul(r, cos)",
        "Add(s, c) -> Sub(c, s)",
    ),
    family(
        "transposes",
        "float[A,B,C] x",
        "a = Transpose<perm = [1, 2, 0]>(x) r = Relu(a) y = Transpose<perm = [1, 0, 2]>(r)",
        "r = Relu(x) y = Transpose<perm = [2, 1, 0]>(r)",
        "[2, 1, 0] -> [0, 2, 1]",
        "[2, 1, 0] -> [0, 1, 2]",
        "y = Transpose<perm = [2, 1, 0]>(r) -> s = Shape(x) t = Gather(s, v2_1_0) "
        "y = Reshape(r, t)",
        "Relu -> Identity",
    ),
    family(
        "transpose_through",
        "float[N,3,3,3] x",
        "a = Transpose<perm = [0, 3, 1, 2]>(x) b = Add(a, w3x1x1) c = Softmax<axis = 1>(b) "
        "p = Pad(c, v0_0_1_0_0_0_0_1) y = Transpose<perm = [0, 2, 3, 1]>(p)",
        "u = Reshape(w3x1x1, v3) b = Add(x, u) c = Softmax<axis = 3>(b) "
        "y = Pad(c, v0_1_0_0_0_0_1_0)",
        "Add(x, u) -> Add(x, w3x1x1)",
        "axis = 3 -> axis = 1",
        "v0_1_0_0_0_0_1_0 -> v0_0_1_0_0_1_0_0",
        "v0_1_0_0_0_0_1_0 -> v0_0_1_0_0_0_0_1",
    ),
    family(
        "reshape_target",
        "float[B,T,6] x",
        "s = Shape<end = 2>(x) t = Concat<axis = 0>(s, v2_3) y = Reshape(x, t)",
        "y = Reshape(x, v0_0_2_3)",
        "v0_0_2_3 -> v1_m1_2_3",
        "v0_0_2_3 -> v2_m1_2_3",
        "v0_0_2_3 -> v0_0_3_2",
        "v0_0_2_3 -> vm1_1_2_3",
        "v0_0_2_3 -> vm1_2_3",
        "y = Reshape(x, v0_0_2_3) -> s = Shape(x) r = Gather(s, v1_0) "
        "t = Concat<axis = 0>(r, v2_3) y = Reshape(x, t)",
    ),
    family(
        "squeeze",
        "float[N,1,T] x",
        "s = Shape(x) t = Gather(s, v0_2) y = Reshape(x, t)",
        "y = Squeeze(x, v1)",
        "Squeeze(x, v1) -> Squeeze(x)",
        "Squeeze(x, v1) -> Flatten<axis = 0>(x)",
        "Squeeze(x, v1) -> Identity(x)",
    ),
    family(
        "slices",
        "float[N,L] x",
        "a = Slice(x, v2, v200, v1) y = Slice(a, v1, v100, v1)",
        "y = Slice(x, v3, v102, v1)",
        "v102 -> v100",
        "v102 -> v200",
        "v102 -> v9223372036854775807",
        "v3, -> v2,",
        "v102, v1 -> v102, v0",
        "v102 -> vm1",
    ),
    family(
        "last_token",
        "float[B,T,4] x",
        "m = MatMul(x, w4x4) y = Gather<axis = 1>(m, im1)",
        "g = Gather<axis = 1>(x, im1) y = MatMul(g, w4x4)",
        "im1 -> i0",
        "im1 -> i4",
        "im1 -> vm1",
        "Gather<axis = 1>(x, im1) -> ReduceMean<keepdims = 0>(x, v1)",
    ),
    family(
        "split",
        "float[N,6] x",
        "y = Slice(x, v0, v3, v1) z = Slice(x, v3, v6, v1)",
        "y, z = Split<axis = 1>(x, v3_3)",
        "y, z -> z, y",
        "v3_3 -> v2_4",
        "y, z = Split<axis = 1>(x, v3_3) -> y = Slice(x, v0, v6, v1, v2) "
        "z = Slice(x, v1, v6, v1, v2)",
    ),
    family(
        "concats",
        "float[N,2] a, float[N,2] b, float[N,2] c",
        "i = Concat<axis = 1>(a, b) y = Concat<axis = 1>(i, c)",
        "y = Concat<axis = -1>(a, b, c)",
        "a, b, c -> c, a, b",
        "a, b, c -> a, b, b",
        "axis = -1 -> axis = 0",
    ),
    family(
        "expand",
        "float[N,3] x, float[M,3] r",
        "s = Shape(x) e = Expand(r, s) y = Add(e, x) t = ReduceMean(x, v0) g = Expand(t, s) "
        "z = ReduceSum(g, v0)",
        "y = Add(r, x) t = ReduceMean(x, v0) s = Shape<end = 1>(x) n = Cast<to = 1>(s) "
        "z = Mul(t, n)",
        "Mul(t, n) -> Identity(t)",
        "Mul(t, n) -> Mul(t, k2)",
        "Shape<end = 1> -> Shape<start = 1>",
    ),
    family(
        "size_arithmetic",
        "float[N,L] x",
        "s = Shape(x) l = Gather(s, i1) a = Add(l, i1) y = Div(a, i2) n = Gather(s, i0) "
        "d = Sub(n, i4) z = Div(d, i3)",
        "l = Shape<start = 1>(x) q = Squeeze(l) h = Div(q, i2) y = Sub(q, h) "
        "s = Shape(x) n = Gather(s, im2) d = Add(n, im4) z = Div(d, i3)",
        "Sub(q, h) -> Identity(h)",
        "Sub(q, h) -> Add(h, i1)",
        "im2 -> im1",
        "z = Div(d, i3) -> m = Mod(d, i3) e = Sub(d, m) z = Div(e, i3)",
        "Squeeze(l) -> Identity(l)",
    ),
    family(
        "size_through_floats",
        "float[N,L] x",
        "s = Shape(x) f = Cast<to = 1>(s) h = Mul(f, k0p5) c = Floor(h) y = Cast<to = 7>(c)",
        "s = Shape(x) y = Div(s, i2)",
        "y = Div(s, i2) -> a = Add(s, i1) y = Div(a, i2)",
        "y = Div(s, i2) -> a = Sub(s, i1) y = Div(a, i2)",
        "y = Div(s, i2) -> a = Div(s, i2) y = Max(a, i1)",
    ),
    family(
        "positions",
        "float[B,T] x",
        "s = Shape(x) t = Gather(s, i1) r = Range(i0, t, i1) c = Min(r, i63) "
        "f = Cast<to = 1>(c) y = Add(x, f)",
        "s = Shape(x) t = Gather(s, im1) r = Range(i0, t, i1) f = Cast<to = 1>(r) "
        "c = Min(f, k63) y = Add(x, c)",
        "Min(f, k63) -> Identity(f)",
        "k63 -> k64",
        "r = Range(i0, t, i1) -> u = Add(t, i1) r = Range(i1, u, i1)",
    ),
    family(
        "casts",
        "float[N,8] x",
        "d = Cast<to = 11>(x) y = Cast<to = 1>(d) i = Cast<to = 7>(x) z = Cast<to = 1>(i)",
        "y = Identity(x) a = Abs(x) f = Floor(a) s = Sign(x) z = Mul(f, s)",
        "Mul(f, s) -> Identity(x)",
        "Mul(f, s) -> Floor(x)",
        "Mul(f, s) -> Round(x)",
        "y = Identity(x) -> h = Cast<to = 10>(x) y = Cast<to = 1>(h)",
        "y = Identity(x) -> y = Cast<to = 11>(x)",
    ),
    family(
        "rounding",
        "float[N,16] x",
        "n = Neg(x) r = Round(n) y = Neg(r) f = Floor(n) z = Neg(f)",
        "y = Round(x) z = Ceil(x)",
        "y = Round(x) -> a = Add(x, k0p5) y = Floor(a)",
        "z = Ceil(x) -> f = Floor(x) z = Add(f, k1)",
        "Ceil -> Floor",
    ),
    family(
        "comparisons",
        "float[N,8] a, float[N,8] b",
        "l = Less(a, b) y = Not(l) g = Greater(a, k0p75) z = Where(g, a, b)",
        "y = GreaterOrEqual(a, b) g = LessOrEqual(a, k0p75) z = Where(g, b, a)",
        "GreaterOrEqual -> Greater",
        "LessOrEqual -> Less",
        "Where(g, b, a) -> Where(g, a, b)",
        "GreaterOrEqual(a, b) -> GreaterOrEqual(b, a)",
    ),
    family(
        "threshold_after_scaling",
        "float[N,8] x",
        "m = Mul(x, k2) y = Greater(m, k0)",
        "y = Greater(x, k0)",
        "Greater -> GreaterOrEqual",
        "k0 -> k0p00001",
    ),
    family(
        "arg_max",
        "float[N,8] x",
        "n = Neg(x) y = ArgMin<axis = 1>(n) v, z = TopK(x, v2)",
        "y = ArgMax<axis = 1>(x) n = Neg(x) v, z = TopK<largest = 0>(n, v2)",
        "ArgMax<axis = 1> -> ArgMax<axis = 1, select_last_index = 1>",
        "ArgMax<axis = 1> -> ArgMax<axis = 1, keepdims = 0>",
        "y = ArgMax<axis = 1>(x) -> r = Relu(x) y = ArgMax<axis = 1>(r)",
        "y = ArgMax<axis = 1>(x) -> r = Tanh(x) y = ArgMax<axis = 1>(r)",
        "largest = 0 -> largest = 1",
    ),
    family(
        "logic",
        "bool[N,4] a, bool[N,4] b",
        "p = Not(a) q = Not(b) y = And(p, q)",
        "o = Or(a, b) y = Not(o)",
        "Or -> And",
        "Or -> Xor",
        "Not(o) -> Identity(o)",
    ),
    family(
        "integers",
        "int64[N,8] x",
        "d = Div(x, i4) m = Mul(d, i4) y = Sub(x, m) a = Add(x, i3) z = Sub(a, i1)",
        "y = Mod<fmod = 1>(x, i4) z = Add(x, i2)",
        "fmod = 1 -> fmod = 0",
        "Mod<fmod = 1>(x, i4) -> Sub(x, x)",
        "z = Add(x, i2) -> f = Cast<to = 1>(x) a = Add(f, k2) z = Cast<to = 7>(a)",
        "z = Add(x, i2) -> f = Cast<to = 3>(x) a = Cast<to = 7>(f) z = Add(a, i2)",
        "z = Add(x, i2) -> f = Abs(x) z = Add(f, i2)",
    ),
    family(
        "embedding",
        "int64[B,T] ids",
        "g = Gather(w300x4, ids) y = Mul(g, k2)",
        "u = Mul(w300x4, k2) y = Gather(u, ids)",
        "y = Gather(u, ids) -> c = Min(ids, i298) y = Gather(u, c)",
        "y = Gather(u, ids) -> c = Mod(ids, i256) y = Gather(u, c)",
        "y = Gather(u, ids) -> c = Abs(ids) y = Gather(u, c)",
        "y = Gather(u, ids) -> c = Slice(u, v0, v256) y = Gather(c, ids)",
        "k2 -> k2p001",
    ),
    family(
        "masked_mean",
        "float[B,T] x, bool[B,T] mask",
        "m = Cast<to = 1>(mask) p = Mul(x, m) s = ReduceSum(p, v1) c = ReduceSum(m, v1) "
        "d = Max(c, k1) y = Div(s, d)",
        "p = Where(mask, x, k0) s = ReduceSum(p, v1) m = Cast<to = 1>(mask) c = ReduceSum(m, v1) "
        "d = Clip(c, k1) y = Div(s, d)",
        "Clip(c, k1) -> Identity(c)",
        "Div(s, d) -> ReduceMean(p, v1)",
        "Where(mask, x, k0) -> Identity(x)",
        "Clip(c, k1) -> Add(c, k0p0001)",
    ),
    family(
        "reductions",
        "float[N,3,H,W] x",
        "a = ReduceMean(x, v3) y = ReduceMean(a, v2) q = Mul(x, x) s = ReduceSum(q, v1) "
        "z = Sqrt(s)",
        "y = GlobalAveragePool(x) z = ReduceL2(x, v1)",
        "GlobalAveragePool -> GlobalMaxPool",
        "GlobalAveragePool(x) -> ReduceMean<keepdims = 0>(x, v2_3)",
        "GlobalAveragePool(x) -> ReduceSum(x, v2_3)",
        "ReduceL2 -> ReduceL1",
        "ReduceL2 -> ReduceSumSquare",
    ),
    family(
        "powers",
        "float[N,8] x",
        "q = Pow(x, k2) y = Sqrt(q) r = Sqrt(x) z = Mul(r, r)",
        "y = Abs(x) r = Sqrt(x) z = Pow(r, k2)",
        "Abs -> Identity",
        "Abs -> Relu",
        "Pow(r, k2) -> Identity(x)",
        "Pow(r, k2) -> Abs(x)",
    ),
    family(
        "tiny_terms",
        "float[N,8] x",
        "a = Add(x, k0p000000001) y = Mul(a, k1) m = Mul(x, k0p0000001) z = Add(m, m)",
        "y = Add(k0p000000001, x) z = Mul(x, k0p0000002)",
        "Add(k0p000000001, x) -> Identity(x)",
        "k0p0000002 -> k0p0000001",
        "k0p0000002 -> k0",
        "k0p0000002 -> km0p0000002",
    ),
    family(
        "neutral_operands",
        "float[N,1] x",
        "o = Div(p1x4, p1x4) y = Mul(x, o) z = Sub(k0, x)",
        "y = Expand(x, v1_4) z = Neg(x)",
        "Expand(x, v1_4) -> Identity(x)",
        "Neg(x) -> Identity(x)",
        "v1_4 -> v1_1_4",
    ),
    family(
        "affine_chain",
        "float[N,4] x",
        "a = Add(x, w4) m = Mul(a, p4) s = Sub(m, w4b) y = Div(s, k3)",
        "f = Div(p4, k3) t = Mul(w4, p4) u = Sub(t, w4b) b = Div(u, k3) m = Mul(x, f) "
        "y = Add(m, b)",
        "Mul(w4, p4) -> Identity(w4)",
        "Sub(t, w4b) -> Sub(w4b, t)",
        "Div(u, k3) -> Identity(u)",
        "Div(p4, k3) -> Mul(p4, k0p333)",
    ),
    family(
        "resize",
        "float[N,1,H,W] x",
        's = Cast<to = 1>(v1_1_2_3) a = Resize<mode = "linear">(x, "", s) y = Mul(a, k2)',
        "s = Cast<to = 1>(v1_1_2_3) a = Mul(x, k2) "
        'y = Resize<mode = "linear", coordinate_transformation_mode = "half_pixel">(a, "", s)',
        '"half_pixel" -> "align_corners"',
        '"half_pixel" -> "asymmetric"',
        '"linear" -> "nearest"',
        "v1_1_2_3 -> v1_1_3_2",
    ),
    family(
        "depth_to_space",
        "float[N,8,2,3] x",
        "a = Reshape(x, v0_2_2_2_2_3) t = Transpose<perm = [0, 1, 4, 2, 5, 3]>(a) "
        "y = Reshape(t, v0_2_4_6)",
        'y = DepthToSpace<blocksize = 2, mode = "CRD">(x)',
        '"CRD" -> "DCR"',
        'DepthToSpace<blocksize = 2, mode = "CRD">(x) -> Reshape(x, v0_2_4_6)',
    ),
    family(
        "cumulative",
        "float[T,T] x",
        "o = Sub(x, x) e = Add(o, k1) u = Trilu(e) y = MatMul(x, u) z = Mul(x, u)",
        "y = CumSum(x, i1) z = Trilu<upper = 1>(x, i0)",
        "CumSum -> CumSum<exclusive = 1>",
        "CumSum -> CumSum<reverse = 1>",
        "(x, i1) -> (x, i0)",
        "upper = 1 -> upper = 0",
        "1>(x, i0) -> 1>(x, i1)",
    ),
    family(
        "branch_on_input",
        "float[N,4] x, int64 rate",
        "c = Equal(rate, i16000) y = If(c)<then_branch = a() => (p) { p = Tanh(x) }, "
        "else_branch = b() => (q) { q = Abs(x) }>",
        "c = Equal(rate, i16000) t = Tanh(x) e = Abs(x) y = Where(c, t, e)",
        "Where(c, t, e) -> Identity(t)",
        "Where(c, t, e) -> Identity(e)",
        "Equal -> GreaterOrEqual",
        "i16000 -> i8000",
    ),
    family(
        "branch_on_size",
        "float[N,4] x",
        "n = Shape<end = 1>(x) c = Equal(n, v1) y = If(c)<then_branch = a() => (p) { p = Neg(x) }, "
        "else_branch = b() => (q) { q = Relu(x) }>",
        "n = Shape<end = 1>(x) c = Equal(n, v1) t = Neg(x) e = Relu(x) y = Where(c, t, e)",
        "Where(c, t, e) -> Identity(t)",
        "Where(c, t, e) -> Identity(e)",
        "Equal -> Greater",
    ),
    family(
        "loop",
        "float[N,4] x",
        'y = Loop(i3, "", x)<body = b(int64 n, bool go, float[N,4] s) => (bool on, float[N,4] t) '
        "{ on = Identity(go) t = Add(s, x) }>",
        "y = Mul(x, k4)",
        "k4 -> k3",
        "k4 -> k8",
    ),
    family(
        "half_precision",
        "float16[N,4] x",
        "u = Cast<to = 10>(w4x4) b = Cast<to = 10>(w4) m = MatMul(x, u) a = Add(m, b) y = Relu(a)",
        "u = Cast<to = 10>(w4x4) b = Cast<to = 10>(w4) a = Gemm<alpha = 1.0>(x, u, b) y = Relu(a)",
        "alpha = 1.0 -> alpha = 1.05",
        "alpha = 1.0 -> transB = 1",
        "(x, u, b) -> (x, u)",
        "Relu -> Abs",
    ),
    family(
        "double_precision",
        "double[N,4] x",
        "t = Cast<to = 11>(k3) y = Div(x, t)",
        "t = Cast<to = 11>(k3) r = Reciprocal(t) y = Mul(x, r)",
        "t = Cast<to = 11>(k3) r = Reciprocal(t) -> t = Reciprocal(k3) r = Cast<to = 11>(t)",
        "y = Mul(x, r) -> m = Mul(x, r) f = Cast<to = 1>(m) y = Cast<to = 11>(f)",
    ),
    family(
        "random",
        "float[N,8] x",
        "a = RandomNormalLike<seed = 3.0>(x) b = RandomNormalLike<seed = 4.0>(x) d = Sub(a, b) "
        "y = Add(x, d)",
        "a = RandomNormalLike<seed = 3.0>(x) b = RandomNormalLike<seed = 4.0>(x) d = Add(x, a) "
        "y = Sub(d, b)",
        "Sub(d, b) -> Sub(d, a)",
        "Sub(d, b) -> Identity(x)",
        "b = RandomNormalLike<seed = 4.0> -> b = RandomNormalLike<seed = 4.0, scale = 1.1>",
        "b = RandomNormalLike -> b = RandomUniformLike",
    ),
]
