import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

from graphopt.files import walk
from graphopt.files.load import load
from graphopt.files.save import save, to_proto, uses_external_data
from graphopt.files.tensors import FileTensor

TEXT = """# A comment, with an unmatched bracket: (
<ir_version: 8, opset_import: ["" : 17], doc_string: "café">
g (float[n] x) => (float[n] y) { y = Relu(x) }
"""


def weight(model, name="w"):
    return model.graph.initializers[name].const_value


def test_large_weights_stay_in_the_file(make_model, tmp_path):
    proto = make_model()
    onnx.save(proto, tmp_path / "m.onnx")
    model = load(tmp_path / "m.onnx")
    assert isinstance(weight(model), FileTensor)
    assert not isinstance(weight(model, "b"), FileTensor)
    assert not uses_external_data(model)
    assert to_proto(model) == proto


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(
    "dtype", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT4", "UINT2", "BOOL", "COMPLEX64"]
)
def test_every_encoding_of_a_weight_is_read_and_written(dtype, raw, make_model, tmp_path):
    code = getattr(TensorProto, dtype)
    array = (np.arange(71 * 71) % 3).reshape(71, 71).astype(helper.tensor_dtype_to_np_dtype(code))
    proto = make_model()
    proto.graph.initializer.append(helper.make_tensor("t", code, array.shape, array, raw=raw))
    onnx.save(proto, tmp_path / "m.onnx")
    save(load(tmp_path / "m.onnx"), tmp_path / "out.onnx", external_data=True)
    for name in ("m.onnx", "out.onnx"):
        np.testing.assert_array_equal(
            weight(load(tmp_path / name), "t").numpy(), array, strict=True
        )


def test_weights_in_many_linked_files_load(make_model, tmp_path):
    """A Hugging Face cache keeps each file under its hash, and links to it by name."""
    snapshot, blobs = tmp_path / "snapshot", tmp_path / "blobs"
    snapshot.mkdir(), blobs.mkdir()
    many_files = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(make_model(), snapshot / "m.onnx", save_as_external_data=True, **many_files)
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.symlink_to(file.rename(blobs / str(number)))
    model = load(snapshot / "m.onnx")
    assert uses_external_data(model)
    assert to_proto(model) == make_model()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["m.onnxtxt", "M.ONNXTXT"])
def test_text_as_windows_saves_it(name, encoding, tmp_path):
    (tmp_path / name).write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert to_proto(load(tmp_path / name)) == to_proto(load(onnx.parser.parse_model(TEXT)))


def test_a_doc_string_in_another_encoding_is_escaped(make_model, tmp_path):
    proto = make_model()
    proto.graph.node[0].doc_string = "caf_"
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString().replace(b"caf_", b"caf\xe9"))
    assert to_proto(load(tmp_path / "m.onnx")).graph.node[0].doc_string == r"caf\xe9"


@pytest.mark.parametrize("convert", [lambda proto: proto, ir.from_proto])
def test_the_argument_is_never_changed(convert, make_model):
    proto = make_model()
    source = convert(proto)
    for value in list(load(source).graph.initializers.values()):
        value.name += "_renamed"
    assert proto == make_model()


def test_nodes_are_sorted_names_made_unique_and_constants_lifted(run):
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["ai.onnx" : 17]>
        g (bool c, float[2] x) => (float[2] y, int64 k) {
            y = If(c) <
                then_branch = a () => (t) { v = Constant<value_float=2.0>() t = Mul(v, n) },
                else_branch = b () => (t) { v = Constant<value_float=3.0>() t = Add(v, n) }>
            n = ai.onnx.Neg(x)
            k = Constant<value_int=7>()
        }""")
    model = load(proto)
    names = [value.name for graph in walk.graphs(model) for value in walk.values(graph)]
    assert len(names) == len(set(names))
    operators = [(node.domain, node.op_type) for node in model.graph.all_nodes()]
    assert operators == [("", op) for op in ("Neg", "If", "Mul", "Add", "Constant")]
    onnx.checker.check_model(to_proto(model), full_check=True)
    y, k = run(to_proto(model), c=np.array(False), x=np.float32([1, 2]))
    assert (y.tolist(), k) == ([2, 1], 7)


@pytest.mark.parametrize(("ir_version", "inputs"), [(3, ["x"]), (4, ["x", "b", "w"])])
def test_weights_listed_as_inputs_are_overridable_from_ir_4(ir_version, inputs, make_model):
    proto = make_model()
    proto.ir_version, proto.opset_import[0].version = ir_version, 7
    proto.graph.input.append(helper.make_tensor_value_info("b", 1, [32]))
    proto.graph.input.append(helper.make_tensor_value_info("w", 1, [32, 32]))
    result = to_proto(load(proto))
    onnx.checker.check_model(result)
    assert [info.name for info in result.graph.input] == inputs


def test_metadata_maps_and_strings_are_kept(make_model, tmp_path):
    proto = make_model()
    helper.set_model_props(proto, {"z": "last first", "a": "ünïcode"})
    graph = proto.graph
    for part in (graph, graph.node[0], graph.input[0], *graph.initializer):
        part.doc_string = "doc"
        part.metadata_props.add(key="k", value="v")
    graph.initializer.append(numpy_helper.from_array(np.array(["é" * 900] * 3, object), "words"))
    scores = helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, []))
    graph.input.append(helper.make_value_info("m", helper.make_sequence_type_proto(scores)))
    onnx.save(proto, tmp_path / "m.onnx")
    save(load(load(tmp_path / "m.onnx")), tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == proto


def test_sparse_weights_read_dense_and_are_written_sparse(make_model):
    values = numpy_helper.from_array(np.float32([5, 6]), "s")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([1, 3])), [2, 2])
    proto = make_model()
    proto.graph.sparse_initializer.append(sparse)
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    model = load(load(proto))
    assert weight(model, "s").numpy().tolist() == [[0, 5], [0, 6]]
    assert weight(model, "c").numpy().tolist() == [[0, 5], [0, 6]]
    assert to_proto(model) == proto
