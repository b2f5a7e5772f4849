import numpy as np
import pytest
from onnx import TensorProto

from tests.passes.canonical.algebra.cases import assert_stays, graph, left_of

IMAGE = "float[N,2,6,7] x"
PAD = "p = Pad(x, [0,0,1,0,0,0,1,2])"


def casts(source, middle, final):
    middle, final = (getattr(TensorProto, name.upper()) for name in (middle, final))
    return graph(f"{source}[4] x", f"a = Cast<to={middle}>(x); y = Cast<to={final}>(a)")


@pytest.mark.parametrize(
    ("source", "middle", "final", "left"),
    [
        ("float16", "float", "float16", "Identity"),
        ("bool", "int64", "float", "Cast"),
        ("int32", "int64", "float", "Cast"),
        ("uint8", "float", "int32", "Cast"),
        ("float", "double", "bool", "Cast"),
    ],
)
def test_a_lossless_detour_goes(source, middle, final, left):
    assert left_of(casts(source, middle, final)) == left


@pytest.mark.parametrize(
    ("source", "middle", "final"),
    [
        ("float", "int32", "float"),
        ("int32", "float", "int32"),
        ("int64", "double", "int64"),
        ("int64", "int32", "int64"),
        ("int8", "uint16", "float"),
        ("int64", "bool", "int64"),
    ],
)
def test_a_lossy_detour_stays(source, middle, final):
    dtype = np.float32 if source == "float" else source
    extreme = 2.5 if source == "float" else np.iinfo(dtype).max // 2
    feeds = {"x": np.array([-3, 0, 1, extreme], dtype)}
    assert_stays(casts(source, middle, final), "merge-chains", "loses information", feeds)


@pytest.mark.parametrize(
    ("body", "left", "opset"),
    [
        (f"{PAD}; y = Conv<pads=[1,0,0,1], strides=[2,1]>(p, w3x2x3x3)", "Conv", 17),
        ('p = Pad<pads=[0,0,1,0,0,0,1,2]>(x); y = Conv<auto_pad="VALID">(p, w3x2x3x3)', "Conv", 7),
        ("p = Pad(x, [1,2], 0.0, [-1]); y = Conv(p, w3x2x3x3)", "Conv", 18),
        (f"{PAD}; y1 = Conv(p, w3x2x3x3); y2 = Conv(p, w1x2x2x2)", "Conv Conv", 17),
        (f"{PAD}; y = AveragePool<kernel_shape=[3,3]>(p)", "AveragePool", 17),
        ("p = Pad(x, [0,0,1,0,0,0,1,2], -inf); y = MaxPool<kernel_shape=[3,3]>(p)", "MaxPool", 17),
        (
            "r = Relu(x); p = Pad(r, [0,0,1,1,0,0,1,1]); y = MaxPool<kernel_shape=[3,3]>(p)",
            "MaxPool Relu",
            17,
        ),
        (f"{PAD}; y = Pad(p, [0,1,1,0,0,0,0,0], 0.0)", "Pad", 17),
    ],
)
def test_pads_fold(body, left, opset):
    assert left_of(graph(IMAGE, body, opset)) == left


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            'p = Pad<mode="reflect">(x, [0,0,1,1,0,0,1,1]); y = Conv(p, w3x2x3x3)',
            "copies of the data",
        ),
        ("p = Pad(x, [0,0,1,1,0,0,1,1], 0.5); y = Conv(p, w3x2x3x3)", "fill is not zero"),
        ("p = Pad(x, [0,1,0,0,0,0,0,0]); y = Conv(p, w3x3x3x3)", "pads the batch or the channels"),
        (
            f'{PAD}; y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(p, w3x2x3x3)',
            "depends on the size",
        ),
        (f"{PAD}; y = Conv(p, w3x2x3x3); y1 = Abs(p)", "used elsewhere"),
        (
            f"{PAD}; y = AveragePool<kernel_shape=[3,3], pads=[1,0,0,0]>(p)",
            "only some of the padding",
        ),
        (f"{PAD}; y = AveragePool<kernel_shape=[2,2]>(p)", "smaller than its window"),
        (f"{PAD}; y = MaxPool<kernel_shape=[3,3]>(p)", "could be the maximum"),
        (f"{PAD}; y = Pad(p, [0,0,1,0,0,0,0,0], 1.0)", "fill differently"),
        ("p = Pad(x, [0,0,-1,0,0,0,0,0]); y = Pad(p, [0,0,1,0,0,0,0,0])", "they crop"),
    ],
)
def test_pads_that_no_neighbour_can_do_stay(body, reason):
    subject = "merge-chains" if body.count("Pad") == 2 else "fold-pads"
    assert_stays(graph(IMAGE, body), subject, reason)
