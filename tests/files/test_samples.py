import pickle

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from graphopt.base.errors import InputError
from graphopt.files.load import load
from graphopt.files.samples import read_samples


def model_taking(inputs):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    return load(onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{ y = Identity(x) }}"))


ONE = model_taking("float[n,3] x")
TWO = model_taking('float[n,3] x, int64[n] "ids:0"')
X, IDS = np.float32([[1, 2, 3]]), np.int64([7])


def test_wider_and_narrower_types_are_converted(tmp_path):
    with (tmp_path / "S.NPZ").open("wb") as file:
        np.savez(file, **{"ids:0": IDS.astype(np.int32), "x": X.astype(">f8")})
    [feeds] = read_samples(tmp_path / "S.NPZ", TWO)
    assert list(feeds) == ["x", "ids:0"]
    np.testing.assert_array_equal(feeds["x"], X, strict=True)
    np.testing.assert_array_equal(feeds["ids:0"], IDS, strict=True)


@pytest.mark.parametrize(("name", "write"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_a_lone_array_feeds_a_single_input(name, write, tmp_path):
    write(tmp_path / name, X)
    assert read_samples(tmp_path / name, ONE)[0]["x"].tolist() == X.tolist()
    with pytest.raises(InputError, match="without a name cannot feed the inputs x, ids:0"):
        read_samples(tmp_path / name, TWO)


def test_a_folder_is_read_in_natural_order_and_only_on_demand(tmp_path):
    for number in (10, 2, 1):
        np.savez(tmp_path / f"s{number}.npz", x=X * number)
    for name in ("._s1.npz", "notes.txt", "s11.npz"):
        (tmp_path / name).write_text("not a sample")
    samples = read_samples(tmp_path, ONE)
    assert [feeds["x"][0, 0] for feeds in samples[:3]] == [1, 2, 10]
    with pytest.raises(InputError, match=r"s11\.npz: this is not a NumPy file"):
        samples[3]


def test_onnx_test_data_goes_by_position(tmp_path):
    folder = tmp_path / "test_data_set_0"
    folder.mkdir()
    onnx.save_tensor(numpy_helper.from_array(X), folder / "input_0.pb")
    sequence = numpy_helper.from_list([IDS, IDS + 1])
    (folder / "input_1.pb").write_bytes(sequence.SerializeToString())
    for source in (tmp_path, folder):
        [feeds] = read_samples(source, model_taking("float[n,3] x, seq(int64[1]) s"))
        assert (feeds["x"].tolist(), feeds["s"]) == (X.tolist(), [7, 8])


def test_strings_and_bfloat16_survive_an_npz(tmp_path):
    halves = X.astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
    np.savez(tmp_path / "s.npz", x=halves, words=np.array(["é", "b"]))
    [feeds] = read_samples(tmp_path / "s.npz", model_taking("bfloat16[1,3] x, string[2] words"))
    np.testing.assert_array_equal(feeds["x"], halves, strict=True)
    np.testing.assert_array_equal(feeds["words"], np.array(["é", "b"], object), strict=True)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"x": X, "ids": IDS}, "no input 'ids'; did you mean 'ids:0'"),
        ({"x": X}, r"no value for input 'ids:0' \(int64\[n\]\)"),
        ({"x": X[0], "ids:0": IDS}, "add the batch axis"),
        ({"x": X.T, "ids:0": IDS}, r"shape \[3, 1\], but the model takes float32\[n,3\]"),
        ({"x": X, "ids:0": IDS + 0.5}, "float64 values"),
        ({"x": X.astype(np.uint8), "ids:0": IDS}, "uint8 values"),
        ({"x": X.astype(np.float64) * 1e300, "ids:0": IDS}, "float64 values"),
        ({"x": X, "ids:0": np.uint64([2**63])}, "uint64 values"),
        ([], "no samples"),
    ],
)
def test_samples_that_do_not_fit(sample, message):
    with pytest.raises(InputError, match=message):
        read_samples(sample, TWO)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_is_never_loaded(tmp_path):
    payload = Touches(tmp_path / "loaded")
    np.savez(tmp_path / "a.npz", x=np.array([payload]))
    np.save(tmp_path / "b.npy", np.array([payload]))
    (tmp_path / "c.npz").write_bytes(pickle.dumps(payload))
    for name in ("a.npz", "b.npy", "c.npz"):
        with pytest.raises(InputError, match="never loaded"):
            read_samples(tmp_path / name, ONE)
    assert not payload.path.exists()


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_every_truncation_is_refused(write, tmp_path):
    write(tmp_path / "s.npz", x=X)
    data = (tmp_path / "s.npz").read_bytes()
    for length in range(len(data)):
        (tmp_path / "s.npz").write_bytes(data[:length])
        with pytest.raises(InputError):
            read_samples(tmp_path / "s.npz", ONE)
