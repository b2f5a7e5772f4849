"""Model pairs that probe the checker.

WRONG ones differ, on WITNESS[name] at least. RIGHT ones are equal up to rounding.
"""
# ruff: noqa: E501, E731, E743, C408

import re

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

rng = np.random.default_rng(11)
WRONG, RIGHT, WITNESS = {}, {}, {}
f32, f16, i64 = np.float32, np.float16, np.int64


def model(signature, body, opset, weights):
    m = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> g {signature} {{ {body} }}'
    )
    for name, value in weights.items():
        if re.search(rf"\b{name}\b", body):
            value = np.asarray(value)
            m.graph.initializer.append(
                numpy_helper.from_array(
                    value.astype(f32) if value.dtype == np.float64 else value, name
                )
            )
    return m


def wrong(name, signature, a, b, feeds, /, opset=17, **weights):
    WRONG[name] = model(signature, a, opset, weights), model(signature, b, opset, weights)
    WITNESS[name] = feeds


def right(name, signature, a, b, /, opset=17, **weights):
    RIGHT[name] = model(signature, a, opset, weights), model(signature, b, opset, weights)


def X(*shape, scale=1.0, dtype=f32):
    return {"x": (rng.standard_normal(shape) * scale).astype(dtype)}


def I(*values):
    return np.array(values, i64)


V = "(float[N,16] x) => (float[N,16] y)"
SEQ = "(float[B,S,8] x) => (float[B,?,8] y)"
W = rng.normal(0, 0.3, (16, 16))
H = rng.normal(0, 0.04, (600, 600))  # 1.4 MB: the model is no longer "light"
HV = "(float[N,600] x) => (float[N,600] y)"
HS = "(float[B,S,600] x) => (float[B,?,600] y)"
IMG = "(float[1,3,224,224] x) => (float[1,?,?,?] y)"
K = rng.normal(0, 0.2, (8, 3, 3, 3))
ID = "y = Identity(x)"

# ---- sizes
wrong(
    "truncated_at_512", SEQ, ID, "y = Slice(x, z, n, ax)", X(1, 600, 8), z=I(0), n=I(512), ax=I(1)
)
wrong(
    "truncation_at_512_dropped",
    SEQ,
    "y = Slice(x, z, n, ax)",
    ID,
    X(1, 600, 8),
    z=I(0),
    n=I(512),
    ax=I(1),
)
wrong(
    "heavy_truncation_at_512_dropped",
    HS,
    "a = MatMul(x, w) y = Slice(a, z, n, ax)",
    "y = MatMul(x, w)",
    X(1, 600, 600),
    z=I(0),
    n=I(512),
    ax=I(1),
    w=H,
)
POS = np.sin(np.arange(512.0))[None, :, None] * np.ones((1, 1, 8))
wrong(
    "positions_baked_to_512",
    SEQ,
    "s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) f = Cast<to=1>(r) p = Sin(f) u = Unsqueeze(p, ax) y = Add(x, u)",
    "n = Shape<start=1,end=2>(x) u = Slice(pos, z, n, ax) y = Add(x, u)",
    X(1, 600, 8),
    one=i64(1),
    zero=i64(0),
    ax=I(1),
    z=I(0),
    pos=POS,
)
SQ = "(float[B,S,S] x) => (float[B,S,S] y)"
wrong(
    "sliding_window_256_dropped",
    SQ,
    "a = Trilu<upper=0>(x) y = Trilu<upper=1>(a, k)",
    "y = Trilu<upper=0>(x)",
    X(1, 300, 300),
    k=i64(-256),
)
wrong(
    "position_through_float16",
    "(float[1,S] x) => (float[1,S] y)",
    "s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) f = Cast<to=1>(r) y = Add(x, f)",
    "s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) h = Cast<to=10>(r) f = Cast<to=1>(h) y = Add(x, f)",
    X(1, 3000),
    one=i64(1),
    zero=i64(0),
)
wrong(
    "empty_batch_crashes",
    "(float[N,4,4] x) => (float[N,16] y)",
    "y = Flatten(x)",
    "y = Reshape(x, s)",
    X(0, 4, 4),
    s=I(0, -1),
)
wrong(
    "squeeze_all_at_batch_1",
    "(float[N,1,8] x) => (float[?,?] y)",
    "y = Squeeze(x, ax)",
    "y = Squeeze(x)",
    X(1, 1, 8),
    ax=I(1),
)
wrong(
    "heavy_squeeze_all_at_length_1",
    "(float[2,S,1,600] x) => (float[?,?,?] y)",
    "a = MatMul(x, w) y = Squeeze(a, ax)",
    "a = MatMul(x, w) y = Squeeze(a)",
    X(2, 1, 1, 600),
    ax=I(2),
    w=H,
)
DIMG = "(float[N,3,H,W] x) => (float[N,?,?,?] y)"
wrong(
    "same_pad_frozen_for_even",
    DIMG,
    'y = Conv<auto_pad="SAME_UPPER",strides=[2,2]>(x, w)',
    "y = Conv<pads=[0,0,1,1],strides=[2,2]>(x, w)",
    X(1, 3, 33, 33),
    w=K,
)
wrong(
    "ceil_mode_dropped",
    DIMG,
    "y = MaxPool<kernel_shape=[2,2],strides=[2,2],ceil_mode=1>(x)",
    "y = MaxPool<kernel_shape=[2,2],strides=[2,2]>(x)",
    X(1, 3, 33, 33),
)
wrong(
    "global_pool_as_fixed_pool",
    "(float[1,4,H,W] x) => (float[1,4,?,?] y)",
    "y = GlobalMaxPool(x)",
    "y = MaxPool<kernel_shape=[64,64],strides=[64,64],ceil_mode=1>(x)",
    X(1, 4, 80, 80),
)
# ---- convolutions and borders
wrong(
    "reflect_pad_as_zero_pad",
    IMG,
    'p = Pad<mode="reflect">(x, pd) y = Conv(p, w)',
    "y = Conv<pads=[1,1,1,1]>(x, w)",
    X(1, 3, 224, 224),
    w=K,
    pd=I(0, 0, 1, 1, 0, 0, 1, 1),
)
wrong(
    "small_shift_through_padding",
    IMG,
    "a = Add(x, c) y = Conv<pads=[1,1,1,1]>(a, w)",
    "y = Conv<pads=[1,1,1,1]>(x, w, b)",
    X(1, 3, 224, 224),
    c=1e-3,
    w=K,
    b=1e-3 * K.sum((1, 2, 3)),
)
KB = rng.normal(0, 0.015, (64, 512, 3, 3))
BC = "(float[1,512,14,14] x) => (float[1,64,14,14] y)"
wrong(
    "wide_conv_shift_through_padding",
    BC,
    "a = Add(x, c) y = Conv<pads=[1,1,1,1]>(a, w)",
    "y = Conv<pads=[1,1,1,1]>(x, w, b)",
    X(1, 512, 14, 14),
    c=1e-3,
    w=KB,
    b=1e-3 * KB.sum((1, 2, 3)),
)
wrong(
    "wide_conv_weights_through_float16",
    BC,
    "y = Conv<pads=[1,1,1,1]>(x, w)",
    "y = Conv<pads=[1,1,1,1]>(x, v)",
    X(1, 512, 14, 14),
    w=KB,
    v=KB.astype(f16).astype(f32),
)
wrong(
    "count_include_pad",
    IMG,
    "y = AveragePool<kernel_shape=[3,3],pads=[1,1,1,1]>(x)",
    "y = AveragePool<kernel_shape=[3,3],pads=[1,1,1,1],count_include_pad=1>(x)",
    X(1, 3, 224, 224),
)
wrong(
    "image_relu6_as_relu",
    IMG,
    "a = Conv(x, w) y = Clip(a, lo, hi)",
    "a = Conv(x, w) y = Relu(a)",
    {"x": rng.uniform(0, 255, (1, 3, 224, 224)).astype(f32)},
    w=K,
    lo=0.0,
    hi=6.0,
)
wrong(
    "image_round_as_floor",
    IMG,
    "a = Mul(x, k) y = Round(a)",
    "a = Mul(x, k) y = Floor(a)",
    {"x": rng.uniform(0, 1, (1, 3, 224, 224)).astype(f32)},
    k=255.0,
)
wrong(
    "image_fake_quant_dropped",
    IMG,
    "a = Mul(x, k) r = Round(a) y = Div(r, k)",
    ID,
    {"x": rng.uniform(0, 1, (1, 3, 224, 224)).astype(f32)},
    k=255.0,
)
wrong(
    "image_qdq_off_by_two_steps",
    IMG,
    "a = Conv(x, w) q = QuantizeLinear(a, s, z) y = DequantizeLinear(q, s, z)",
    "a = Conv(x, w) q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z) y = Add(d, off)",
    X(1, 3, 224, 224),
    w=K,
    s=0.047,
    z=np.uint8(128),
    off=0.1,
)
wrong(
    "image_float_mask_inverted",
    IMG,
    "a = Conv(x, w) g = Greater(a, t) y = Cast<to=1>(g)",
    "a = Conv(x, w) g = Less(a, t) y = Cast<to=1>(g)",
    X(1, 3, 224, 224),
    w=rng.normal(0, 0.2, (64, 3, 3, 3)),
    t=0.7,
)
wrong(
    "image_sign_negated",
    "(float[1,512,28,28] x) => (float[1,?,?,?] y)",
    "a = Conv(x, w) y = Sign(a)",
    "a = Conv(x, w) b = Sign(a) y = Neg(b)",
    X(1, 512, 28, 28),
    w=rng.normal(0, 0.015, (512, 512, 3, 3)),
)
# ---- rare thresholds
wrong(
    "heavy_relu6_as_relu",
    HV,
    "a = MatMul(x, w) y = Clip(a, lo, hi)",
    "a = MatMul(x, w) y = Relu(a)",
    X(2, 600, scale=4),
    w=H,
    lo=0.0,
    hi=6.0,
)
wrong(
    "heavy_norm_epsilon_dropped",
    HV,
    "a = MatMul(x, w) n = ReduceL2<axes=[1]>(a) m = Max(n, eps) y = Div(a, m)",
    "a = MatMul(x, w) n = ReduceL2<axes=[1]>(a) y = Div(a, n)",
    X(2, 600, scale=0),
    w=H,
    eps=1e-12,
)
wrong(
    "softmax_unstable",
    V,
    "y = Softmax(x)",
    "e = Exp(x) s = ReduceSum(e, ax) y = Div(e, s)",
    X(2, 16, scale=80),
    ax=I(1),
)
wrong(
    "sentinel_minus_999_ignored",
    V,
    "e = Equal(x, s) y = Where(e, z, x)",
    ID,
    {"x": np.full((1, 16), -999, f32)},
    s=-999.0,
    z=0.0,
)
wrong(
    "sentinel_vector_ignored",
    V,
    "e = Equal(x, s) y = Where(e, z, x)",
    ID,
    {"x": np.full((1, 16), -999, f32)},
    s=np.full(16, -999.0),
    z=0.0,
)
EMB = rng.normal(0, 1, (30000, 16))
TOK = "(int64[B,S] x) => (float[B,S,16] y)"
wrong(
    "light_pad_token_not_masked",
    TOK,
    "g = Gather(w, x) e = Equal(x, pad) u = Unsqueeze(e, ax) y = Where(u, z, g)",
    "y = Gather(w, x)",
    {"x": I([5, 9, 1, 1])},
    w=EMB[:16000],
    pad=i64(1),
    ax=I(2),
    z=0.0,
)
BAD = EMB.copy()
BAD[100:104] = 0
wrong(
    "heavy_special_token_rows_zeroed",
    TOK,
    "y = Gather(w, x)",
    "y = Gather(v, x)",
    {"x": I([101, 9, 102])},
    w=EMB,
    v=BAD,
)
wrong(
    "greater_equal_after_scale",
    "(float[N,16] x) => (bool[N,16] y)",
    "a = Mul(x, k) y = Greater(a, t)",
    "a = Mul(x, k) y = GreaterOrEqual(a, t)",
    {"x": np.full((1, 16), 2, f32)},
    k=5.0,
    t=10.0,
)
# ---- masks, and outputs of mixed scale
SUP = np.zeros(16)
SUP[3] = -1e9
wrong(
    "suppressed_logit_hides_sign_flip",
    V,
    "a = MatMul(x, w) t = Tanh(a) y = Add(t, m)",
    "a = MatMul(x, w) t = Tanh(a) y = Sub(m, t)",
    X(2, 16),
    w=W,
    m=SUP,
)
HSUP = np.zeros(600)
HSUP[:3] = -1e9
wrong(
    "heavy_suppressed_logit_hides_all",
    HV,
    "a = MatMul(x, w) y = Add(a, m)",
    "a = MatMul(x, v) y = Add(a, m)",
    X(2, 600),
    w=H,
    v=H.T.copy(),
    m=HSUP,
)
wrong(
    "price_column_hides_probability",
    "(float[N,16] x) => (float[N,32] y)",
    "s = Sigmoid(x) p = Add(x, big) y = Concat<axis=1>(p, s)",
    "s = HardSigmoid(x) p = Add(x, big) y = Concat<axis=1>(p, s)",
    X(2, 16),
    big=450001.0,
)
MS = "(float[B,S] x, int64[B,S] mask) => (float[B,S] y)"
wrong(
    "mask_where_as_add",
    MS,
    "c = Cast<to=9>(mask) a = Where(c, x, n) y = Softmax(a)",
    "c = Cast<to=9>(mask) m = Where(c, z, n) a = Add(x, m) y = Softmax(a)",
    {**X(1, 4), "mask": I([0, 0, 0, 0])},
    n=-1e4,
    z=0.0,
)
# ---- long reductions, small errors
L = rng.normal(0, 0.004, (65536, 4))
LV = "(float[N,65536] x) => (float[N,4] y)"
LB = L.copy()
LB[-1] = 0
wrong(
    "long_sum_last_term_dropped", LV, "y = MatMul(x, w)", "y = MatMul(x, v)", X(2, 65536), w=L, v=LB
)
wrong(
    "long_sum_scaled_1e4",
    LV,
    "y = MatMul(x, w)",
    "y = MatMul(x, v)",
    X(2, 65536),
    w=L,
    v=L * 1.0001,
)
wrong(
    "unbiased_variance_4096",
    "(float[N,4096] x) => (float[N,4096] y)",
    "y = LayerNormalization(x, s)",
    "y = LayerNormalization(x, t)",
    X(2, 4096),
    s=np.ones(4096),
    t=np.full(4096, (4095 / 4096) ** 0.5),
)
wrong("gelu_tanh_for_erf", V, "y = Gelu(x)", 'y = Gelu<approximate="tanh">(x)', X(2, 16), opset=20)
GN = "(float[N,4,8,8] x) => (float[N,4,8,8] y)"
wrong(
    "one_pass_variance_kernel",
    GN,
    "y = InstanceNormalization(x, s, b)",
    "y = GroupNormalization<num_groups=4>(x, s, b)",
    {"x": X(1, 4, 8, 8)["x"] + f32(1000)},
    opset=21,
    s=np.ones(4),
    b=np.zeros(4),
)
# ---- float16
V16 = "(float16[N,64] x) => (float16[N,64] y)"
W16 = rng.normal(0, 0.125, (64, 64)).astype(f16)
wrong(
    "half_scale_2_percent",
    V16,
    "y = MatMul(x, w)",
    "y = MatMul(x, v)",
    X(2, 64, dtype=f16),
    w=W16,
    v=W16 * f16(1.02),
)
wrong(
    "half_quick_gelu",
    V16,
    "a = MatMul(x, w) y = Gelu(a)",
    "a = MatMul(x, w) m = Mul(a, k) s = Sigmoid(m) y = Mul(a, s)",
    X(2, 64, dtype=f16),
    opset=20,
    w=W16,
    k=f16(1.702),
)
wrong(
    "half_overflow_clamp_dropped",
    V16,
    "a = Mul(x, k) y = Clip(a, lo, hi)",
    "y = Mul(x, k)",
    X(2, 64, scale=2000, dtype=f16),
    k=f16(64),
    lo=f16(-64504),
    hi=f16(64504),
)
DEEP = " ".join(
    f"m{i} = MatMul(h{i}, w) t{i} = Tanh(m{i}) h{i + 1} = Add(h{i}, t{i})" for i in range(12)
)
wrong(
    "half_deep_scale_5_percent",
    V16,
    f"h0 = Identity(x) {DEEP} y = Identity(h12)",
    f"h0 = Identity(x) {DEEP} y = Mul(h12, k)",
    X(2, 64, dtype=f16),
    w=W16,
    k=f16(1.05),
)
M16 = np.zeros(64, f16)
M16[5] = -10000
wrong(
    "half_mask_1e4_hides_sign_flip",
    V16,
    "t = Tanh(x) y = Add(t, m)",
    "t = Tanh(x) y = Sub(m, t)",
    X(2, 64, dtype=f16),
    m=M16,
)
# ---- integers
IV = "(int64[N,8] x) => (int64[N,8] y)"
wrong(
    "timestamps_through_int32",
    IV,
    "y = Div(x, k)",
    "a = Cast<to=6>(x) b = Cast<to=7>(a) y = Div(b, k)",
    {"x": np.full((1, 8), 1_700_000_000_000)},
    k=i64(1000),
)
wrong(
    "int32_through_int16",
    "(int32[N,8] x) => (int32[N,8] y)",
    ID,
    "a = Cast<to=5>(x) y = Cast<to=6>(a)",
    {"x": np.full((1, 8), 50256, np.int32)},
)
wrong(
    "mod_sign", IV, "y = Mod(x, k)", "y = Mod<fmod=1>(x, k)", {"x": np.full((1, 8), -3)}, k=i64(7)
)
wrong(
    "uint8_image_squared",
    "(uint8[1,3,224,224] x) => (float[1,3,224,224] y)",
    "y = Cast<to=1>(x)",
    "a = Cast<to=1>(x) y = Mul(a, a)",
    {"x": rng.integers(0, 256, (1, 3, 224, 224), dtype=np.uint8)},
)
# ---- loops and branches
LOOP = "y = Loop(TRIPS, go, x) <body = b (int64 i, bool c, float[N,16] h) => (bool d, float[N,16] o) { d = Identity(c) o = Add(h, step) }>"
LS = "(float[N,16] x, int64 n) => (float[N,16] y)"
wrong(
    "loop_capped_at_10",
    LS,
    LOOP.replace("TRIPS", "n"),
    "m = Min(n, cap) " + LOOP.replace("TRIPS", "m"),
    {**X(1, 16), "n": np.array(20)},
    go=True,
    step=0.25,
    cap=i64(10),
)
wrong(
    "loop_cap_dropped",
    LS,
    "m = Min(n, cap) " + LOOP.replace("TRIPS", "m"),
    LOOP.replace("TRIPS", "n"),
    {**X(1, 16), "n": np.array(20)},
    go=True,
    step=0.25,
    cap=i64(10),
)
BR = "a = MatMul(x, w) m = ReduceMax<keepdims=0>(a) c = Greater(m, t) y = If(c) <then_branch = p () => (float[N,600] u) {{ u = {}(a) }}, else_branch = q () => (float[N,600] e) {{ e = Identity(a) }}>"
wrong(
    "heavy_data_branch_wrong",
    HV,
    BR.format("Tanh"),
    BR.format("Neg"),
    X(2, 600, scale=5),
    w=H,
    t=10.0,
)
# ---- ties, NaN
wrong(
    "argmax_last_index",
    "(float[N,16] x) => (int64[N,1] y)",
    "y = ArgMax<axis=1>(x)",
    "y = ArgMax<axis=1,select_last_index=1>(x)",
    X(1, 16, scale=0),
)
wrong(
    "round_half_up",
    V,
    "y = Round(x)",
    "a = Add(x, h) y = Floor(a)",
    {"x": np.full((1, 16), 0.5, f32)},
    h=0.5,
)
wrong(
    "nan_imputation_dropped",
    V,
    "n = IsNaN(x) y = Where(n, z, x)",
    ID,
    {"x": np.full((1, 16), np.nan, f32)},
    z=0.0,
)
wrong(
    "heavy_nonzero_threshold_moved",
    "(float[1,64,128,128] x) => (int64[4,?] y)",
    "a = Conv(x, w) g = Greater(a, t) y = NonZero(g)",
    "a = Conv(x, w) g = Greater(a, u) y = NonZero(g)",
    X(1, 64, 128, 128),
    w=rng.normal(0, 0.04, (64, 64, 3, 3)),
    t=0.3,
    u=3.0,
)
# ---- jitter as an excuse
MEAN, STD, W4 = (
    np.array([3.1, 2020, 0.5, 7.2]),
    np.array([1.2, 1e-8, 0.3, 2]),
    rng.normal(0, 0.3, (4, 3)),
)
ROWS = {
    "x": np.c_[
        rng.normal(3, 1, 8), np.full(8, 2020), rng.normal(0.5, 0.3, 8), rng.normal(7, 2, 8)
    ].astype(f32)
}
wrong(
    "scaler_with_constant_column_folded",
    "(float[N,4] x) => (float[N,3] y)",
    "a = Sub(x, m) b = Div(a, s) g = MatMul(b, w) y = Softmax(g)",
    "g = Gemm(x, v, c) y = Softmax(g)",
    ROWS,
    m=MEAN,
    s=STD,
    w=W4,
    v=W4 / STD[:, None],
    c=-(MEAN / STD) @ W4,
)
FREQ = 2.0 ** np.arange(16) * np.pi
wrong(
    "fourier_features_hide_2_percent",
    V,
    "a = Mul(x, f) y = Sin(a)",
    "a = Mul(x, f) s = Sin(a) y = Mul(s, k)",
    X(2, 16),
    f=FREQ,
    k=np.r_[1.02, np.ones(15)],
)
wrong(
    "length_ceil_reassociated",
    "(float[1,S] x) => (float[1,?] y)",
    "s = Shape<start=1>(x) f = Cast<to=1>(s) a = Mul(f, k) d = Div(a, r) c = Ceil(d) n = Cast<to=7>(c) y = Slice(x, z, n, o)",
    "s = Shape<start=1>(x) f = Cast<to=1>(s) d = Mul(f, q) c = Ceil(d) n = Cast<to=7>(c) y = Slice(x, z, n, o)",
    X(1, 44100),
    k=16000.0,
    r=44100.0,
    q=16000 / 44100,
    z=I(0),
    o=I(1),
)
# ---- cropped regions: three strides of 2 have a period of 8, and the crop keeps the length modulo 4
K8 = rng.normal(0, 0.2, (3, 3, 3, 3))
S2 = lambda i, o, pad: f"{o} = Conv<{pad},strides=[2,2]>({i}, w) "
SAME = 'auto_pad="SAME_UPPER"'
wrong(
    "third_same_pad_frozen",
    "(float[1,3,220,220] x) => (float[1,3,?,?] y)",
    S2("x", "a", SAME) + S2("a", "b", SAME) + S2("b", "y", SAME),
    S2("x", "c", "pads=[0,0,1,1]")
    + S2("c", "d", "pads=[0,0,1,1]")
    + S2("d", "y", "pads=[0,0,1,1]"),
    X(1, 3, 220, 220),
    w=K8,
)
# ---- wrong only with ONNX Runtime's optimizations on, which trust a stale value_info
COUNT = "r = Relu(x) s = Shape(r) n = Gather(s, zero) f = Cast<to=1>(n) y = Div(r, f) "
QDQ = "q = QuantizeLinear(x, t, z) d = DequantizeLinear(q, t, z) k = DequantizeLinear(wq, t, wz) p = MatMul(d, k) a = Mul(p, big) b = Cast<to=10>(a) c = Tanh(b) g = Mul(c, c) e = Cast<to=1>(g)"
ON = dict(
    zero=i64(0),
    t=0.02,
    z=np.uint8(128),
    wz=np.int8(0),
    wq=rng.integers(-127, 128, (16, 16), dtype=np.int8),
    big=0.1,
)
for name, signature, body in (
    ("optimized_only_stale_shape", V, COUNT),
    (
        "optimized_only_beside_float16",
        "(float[N,16] x) => (float[N,16] y, float[N,16] e)",
        COUNT + QDQ,
    ),
):
    WRONG[name], WITNESS[name] = (
        (model(signature, body, 17, ON), model(signature + " <float[1,16] r>", body, 17, ON)),
        X(4, 16),
    )

# ---- the kernel that is deployed: accuracy_level only acts when weights are prepacked
for_level = "y = com.microsoft.MatMulNBits<K=32, N=2, bits=4, block_size=32, accuracy_level={}>(x, b, s)".format
wrong(
    "nbits_accuracy_level",
    "(float[N,32] x) => (float[N,2] y)",
    for_level(0),
    for_level(4),
    X(4, 32),
    opset=21,
    b=rng.integers(0, 256, (2, 1, 16), dtype=np.uint8),
    s=np.array([0.1, 0.2]),
)
for side in WRONG["nbits_accuracy_level"]:
    side.opset_import.add(domain="com.microsoft", version=1)
# ---- once jitter changes a shape, any shape and any values pass
KEPT = "s = Mul(x, k) c = Greater(s, t) {} z = Gather(w, i)".format
wrong(
    "jitter_excuses_any_shape",
    "(float[8] x) => (float[?] y, float[600] z)",
    KEPT("y = Compress(x, c)"),
    KEPT("u = Compress(x, c) y = Concat<axis=0>(u, u, u)"),
    {"x": np.array([100, 200, 300, 1, 2, 3, 4, 5], f32)},
    k=1.1,
    t=110.0,
    i=i64(0),
    w=H,
)

# ---- RIGHT
right(
    "long_matmul_split_in_two",
    LV,
    "y = MatMul(x, w)",
    "a, b = Split<axis=1>(x) p = MatMul(a, u) q = MatMul(b, v) y = Add(p, q)",
    w=L,
    u=L[:32768],
    v=L[32768:],
)
right(
    "long_mean_as_matmul",
    "(float[N,16384] x) => (float[N,1] y)",
    "y = ReduceMean<axes=[1]>(x)",
    "y = MatMul(x, w)",
    w=np.full((16384, 1), 1 / 16384),
)
right(
    "global_pool_as_reduce_mean",
    "(float[N,4,128,128] x) => (float[N,4,1,1] y)",
    "y = GlobalAveragePool(x)",
    "y = ReduceMean<axes=[2,3]>(x)",
)
right(
    "sum_after_transpose",
    "(float[4096,8] x) => (float[8] y)",
    "y = ReduceSum<keepdims=0>(x, z)",
    "t = Transpose(x) y = ReduceSum<keepdims=0>(t, o)",
    z=I(0),
    o=I(1),
)
right(
    "sigmoid_spelled_out",
    V,
    "y = Sigmoid(x)",
    "n = Neg(x) e = Exp(n) a = Add(e, one) y = Reciprocal(a)",
    one=1.0,
)
right(
    "tanh_by_sigmoid",
    V,
    "a = Mul(x, two) s = Sigmoid(a) m = Mul(s, two) y = Sub(m, one)",
    "y = Tanh(x)",
    one=1.0,
    two=2.0,
)
right(
    "log_softmax",
    V,
    "y = LogSoftmax(x)",
    "m = ReduceMax<axes=[1]>(x) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, ax) l = Log(s) y = Sub(d, l)",
    ax=I(1),
)
right("div_255_as_mul", IMG, "y = Div(x, k)", "y = Mul(x, r)", k=255.0, r=1 / 255)
right(
    "normalize_merged",
    V,
    "a = Sub(x, m) y = Div(a, s)",
    "a = Mul(x, r) y = Add(a, b)",
    m=0.5,
    s=0.25,
    r=4.0,
    b=-2.0,
)
right(
    "wide_conv_scale_folded",
    BC,
    "a = Conv<pads=[1,1,1,1]>(x, w) y = Mul(a, k)",
    "y = Conv<pads=[1,1,1,1]>(x, v)",
    w=KB,
    k=1.7,
    v=KB * 1.7,
)
right(
    "softmax_before_argmax_kept",
    "(float[N,16] x) => (int64[N,1] y)",
    "a = MatMul(x, w) b = Mul(a, k) y = ArgMax<axis=1>(b)",
    "b = MatMul(x, v) y = ArgMax<axis=1>(b)",
    w=W,
    k=0.3,
    v=W * 0.3,
)
right("cube_as_products", V, "y = Pow(x, three)", "a = Mul(x, x) y = Mul(a, x)", three=3.0)
right(
    "avgpool_as_conv",
    "(float[N,2,32,32] x) => (float[N,2,?,?] y)",
    "y = AveragePool<kernel_shape=[7,7]>(x)",
    "y = Conv<group=2>(x, w)",
    w=np.full((2, 1, 7, 7), 1 / 49),
)
right(
    "loop_unrolled",
    V,
    LOOP.replace("TRIPS", "n"),
    "y = Add(x, total)",
    n=i64(100),
    go=True,
    step=0.1,
    total=10.0,
)
right(
    "conv_transpose_scale_folded",
    "(float[1,2048,6,6] x) => (float[1,4,?,?] y)",
    "a = ConvTranspose(x, w) y = Mul(a, k)",
    "y = ConvTranspose(x, v)",
    w=(CT := rng.normal(0, 0.01, (2048, 4, 4, 4))),
    k=1.7,
    v=CT * 1.7,
)
