import numpy as np
import pytest

from graphopt.testing import assert_does_not_fire
from tests.support import normal, operators, optimized, parse

NORM = "y = BatchNormalization<epsilon = 0.01>(c, scale, shift, mean, variance)"
ONLY = {"passes": ["fold-batch-norm"]}


def model(signature, nodes, dtype=np.float32, **shapes):
    weights = {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}
    for seed, name in enumerate(["scale", "shift", "mean"], start=1):
        weights[name] = normal(4, seed=seed, dtype=dtype)
    variance = np.abs(normal(4, seed=4, dtype=dtype))
    return parse(f"g {signature} {{ {nodes} {NORM} }}", **weights, variance=variance)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("dims", "nodes", "shapes", "left"),
    [
        ("N,4,5,5", "c = Conv<group = 2>(x, w, b)", {"w": (4, 2, 3, 3), "b": (4,)}, "Conv"),
        ("N,4,5", "c = Conv(x, w)", {"w": (4, 4, 1)}, "Conv"),
        ("N,6,3,3", "c = ConvTranspose<group = 2>(x, w)", {"w": (6, 2, 2, 2)}, "ConvTranspose"),
        ("N,3", "c = Gemm<transB = 1, beta = 0.5>(x, w, b)", {"w": (4, 3), "b": (1,)}, "Gemm"),
        ("N,3", "c = Gemm<alpha = 2.0>(x, w)", {"w": (3, 4)}, "Gemm"),
        ("N,3", "c = MatMul(x, w)", {"w": (3, 4)}, "Gemm"),
    ],
)
def test_folds(dims, nodes, shapes, left, dtype):
    element = "float16" if dtype is np.float16 else "float"
    before = model(f"({element}[{dims}] x) => (y)", nodes, dtype, **shapes)
    assert operators(optimized(before, **ONLY)) == {left: 1}


def test_stays_when_the_channels_are_not_the_products_last_axis():
    before = model("(float[N,4,3] x) => (y)", "c = MatMul(x, w)", w=(3, 4))
    assert_does_not_fire("fold-batch-norm", before, because="one number for each channel")


def test_stays_when_the_folded_weights_overflow():
    before = parse(
        f"g (float16[N,1,2] x) => (y) {{ c = Conv(x, w) {NORM} }}",
        w=np.full((1, 1, 1), 300, np.float16),
        scale=np.full(1, 300, np.float16),
        **{name: np.zeros(1, np.float16) for name in ("shift", "mean", "variance")},
    )
    assert_does_not_fire("fold-batch-norm", before, because="do not fit float16")


def test_the_conv_keeps_its_name():
    before = model("(float[N,4,5] x) => (y)", "c = Conv(x, w)", w=(4, 4, 1))
    before.graph.node[0].name, before.graph.node[1].name = "stem/conv", "stem/norm"
    assert [node.name for node in optimized(before, **ONLY).graph.node] == ["stem/conv"]


def test_folds_although_the_shape_of_its_result_is_read():
    nodes = f"c = Conv(x, w) {NORM} s = Shape(y) f = Flatten(y) e = Softmax(f) z = Reshape(e, s)"
    before = model("(float[N,4,H,W] x) => (z)", "c = Conv(x, w)", w=(4, 4, 2, 2))
    tail = parse(f"g (float[N,4,H,W] x) => (z) {{ {nodes} }}")
    before.graph.node.extend(tail.graph.node[2:])
    assert "BatchNormalization" not in operators(optimized(before))
