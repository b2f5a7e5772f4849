"""The table is held to ONNX Runtime: the places of a placewise axis can be shuffled."""

import numpy as np
import pytest

from graphopt.files.load import load
from graphopt.graph.axes import Way, crossing_of
from graphopt.graph.reader import Reader
from graphopt.graph.shapes import Shapes
from tests.support import normal, parse, run

_HEADER = '<ir_version: 11, opset_import: ["" : 23, "ai.onnx.ml" : 3]>'
_SCAN = """h, y = Scan(a, b) <num_scan_inputs = 1, body = g (float[3,4] old, float[3,4] step)
    => (float[3,4] new, float[3,4] out) { s = Add(old, step) new = Softmax(s) out = Neg(new) }>"""
_LOOP = """y = Loop(two, , a) <body = g (int64 i, bool go, float[3,4] old)
    => (bool on, float[3,4] new) { on = Identity(go) s = Mul(old, b)
    new = Softmax <axis = 0> (s) }>"""
_CONSTANTS = {
    "two": 2,
    "one": [1],
    "three": [3],
    "pads": [0, 1, 0, 0, -1, 0],
    "twice": [1, 2, 1],
    "scales": np.float32([1, 1.1, 2]),
    "target": [2, 3, 2, 2],
}
_INDICES = {"rows": [[1, 0], [2, 2]], "coordinates": [[[1], [0]], [[2], [2]]]}
X = (2, 3, 4)

# A node, the shapes of its inputs a, b, c..., and a letter for the way along each axis of y.
CASES = [
    ("y = Add(a, b)", [X, (3, 1)], "PPP"),
    ("y = Conv <pads = [1, 1]> (a, b)", [X, (5, 3, 3)], "PAW"),
    ("y = ConvTranspose(a, b)", [X, (3, 5, 2)], "PAW"),
    ("y = MaxPool <kernel_shape = [2]> (a)", [X], "PPW"),
    ("y = GlobalAveragePool(a)", [X], "PPA"),
    ("y = InstanceNormalization(a, b, c)", [X, (3,), (3,)], "PPA"),
    ("y = LayerNormalization <axis = 1> (a, b)", [X, (3, 4)], "PAA"),
    ("y = Softmax <axis = 1> (a)", [X], "PAP"),
    ("y = CumSum(a, two)", [X], "PPA"),
    ("y = ReduceSum <keepdims = 0> (a, one)", [X], "PP"),
    ("y = Concat <axis = 1> (a, b)", [X, X], "PWP"),
    ("y = Slice(a, one, three, one)", [X], "PWP"),
    ("y = Pad(a, pads)", [X], "PWP"),
    ("y = Tile(a, twice)", [X], "PAP"),
    ("y = Resize(a, , scales)", [X], "PWW"),
    ("y = Transpose <perm = [2, 0, 1]> (a)", [X], "PPP"),
    ("y = Reshape(a, target)", [X], "PPAA"),
    ("y = Unsqueeze(a, one)", [X], "PAPP"),
    ("y = Gather <axis = 1> (a, rows)", [X], "PPPP"),
    ("y = GatherND <batch_dims = 1> (a, coordinates)", [X], "PPP"),
    ("y = Trilu(a)", [X], "PWW"),
    ("y = MatMul(a, b)", [X, (2, 4, 5)], "PPP"),
    ("y = Gemm <transB = 1> (a, b, c)", [(3, 4), (5, 4), (5,)], "PP"),
    ('y = Einsum <equation = "...ij,kj"> (a, b)', [X, (5, 4)], "PPP"),
    ("y = Attention(a, b, c, d)", [(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4), (3, 5)], "PWPA"),
    ("y = Attention <is_causal = 1> (a, b, c)", [(2, 2, 3, 4)] * 3, "PWWA"),
    ("y = RotaryEmbedding(a, b, c)", [(2, 2, 3, 4), (2, 3, 2), (2, 3, 2)], "PPPA"),
    ("y = RNN <hidden_size = 5> (a, b, c, , , d)", [X, (1, 5, 4), (1, 5, 5), (1, 3, 5)], "APPA"),
    ("y = ai.onnx.ml.Normalizer(a)", [(3, 4)], "PA"),
    ("y = ai.onnx.ml.LinearRegressor <coefficients = [1.0, 2.0]> (a)", [(3, 2)], "PA"),
    (_SCAN, [(3, 4), X], "APA"),
    (_LOOP, [(3, 4), (3, 4)], "AP"),
]


@pytest.mark.parametrize(("text", "shapes", "ways"), CASES)
def test_an_entry_says_what_the_operator_does(text, shapes, ways):
    feeds = {
        name: normal(*shape, seed=ord(name)) for name, shape in zip("abcd", shapes, strict=False)
    }
    feeds |= {name: np.array(item) for name, item in _INDICES.items() if name in text}
    types = {"f": "float", "i": "int64"}
    ports = ", ".join(f"{types[x.dtype.kind]}{list(x.shape)} {name}" for name, x in feeds.items())
    proto = parse(f"{_HEADER} g ({ports}) => (y) {{ {text} }}", **_CONSTANTS)
    model = load(proto)
    [node] = model.graph
    crossing = crossing_of(Reader(model, Shapes(model)), node)
    result = dict(crossing.results(node))[model.graph.outputs[0]]
    assert "".join(axis.way.name[0] for axis in result) == ways

    [y] = run(proto, feeds)
    for at, axis in enumerate(result):
        if axis.way is Way.PLACEWISE:
            rolled = {
                value.name: np.roll(feeds[value.name], 1, axes.index(axis))
                for value, axes in crossing.operands(node)
                if axis in axes
            }
            np.testing.assert_allclose(run(proto, feeds | rolled)[0], np.roll(y, 1, at), atol=1e-5)


def test_an_operator_without_an_entry_has_no_crossing():
    model = load(parse("g (float[3] a) => (y) { y = NonZero(a) }"))
    assert crossing_of(Reader(model, Shapes(model)), model.graph[0]) is None
