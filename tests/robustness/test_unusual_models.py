"""Each model has a no-op to remove, so that its unusual part goes through every check."""

import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphopt
from tests.support import normal, operators, parse, run

X = normal(2, 4)


def narrow(array, dtype):
    return np.asarray(array).astype(helper.tensor_dtype_to_np_dtype(dtype))


def assert_optimizes(model, feeds, target="portable"):
    result = graphopt.optimize(model, strict=True, target=target)
    assert operators(result.model).total() < operators(model).total()
    assert "Identity" not in operators(result.model)
    np.testing.assert_equal(run(result.model, feeds), run(model, feeds))
    onnx.checker.check_model(result.model)
    return result.model


def test_ir_3_and_opset_7():
    model = parse(
        """<ir_version: 3, opset_import: ["" : 7]>
        g (float[n,4] x, float[4] w) => (float[n,4] y, int64[1] size) {
            i = Identity(x) v = Neg(w) y = Add(i, v) size = Shape(w) }""",
        w=normal(4),
    )
    result = assert_optimizes(model, {"x": X})
    assert [info.name for info in result.graph.input] == ["x"]
    onnx.checker.check_model(result, full_check=True)


@pytest.mark.parametrize("dtype", ["FLOAT16", "BFLOAT16", "FLOAT8E5M2", "FLOAT8E4M3FN"])
def test_narrow_floats_inside_and_at_the_interface(dtype):
    code = getattr(TensorProto, dtype)
    model = parse(
        f"""g ({dtype.lower()}[n,4] x) => ({dtype.lower()}[n,9000] y) {{
            i = Identity(x) a = Cast<to=1>(i) b = Cast<to=1>(w) m = MatMul(a, b)
            c = Cast<to={code}>(m) y = Identity(c) }}""",
        opset=21,
        w=narrow(normal(4, 9000), code),
    )
    result = graphopt.optimize(model, strict=True).model
    assert operators(result) == {"Cast": 3, "MatMul": 1}
    assert result.graph.initializer == model.graph.initializer
    assert result.graph.input == model.graph.input

    model.graph.node[3].op_type = "Einsum"
    model.graph.node[3].attribute.append(helper.make_attribute("equation", "ij,kl->il"))
    assert graphopt.verify(model, result).verdict == "rejected"


@pytest.mark.parametrize("columns", [3, 9001])
def test_int4_weights_stay_packed(columns):
    model = parse(
        f"""g (float[n,4] x) => (float[n,{columns}] y) {{
            d = DequantizeLinear(w, s) i = Identity(d) y = MatMul(x, i) }}""",
        opset=21,
        w=narrow(np.arange(4 * columns).reshape(4, -1) % 15 - 7, TensorProto.INT4),
        s=np.float32(0.5),
    )
    assert assert_optimizes(model, {"x": X}).graph.initializer == model.graph.initializer


def test_strings():
    model = parse(
        """g (string[n] x) => (string[m] y) {
            i = Identity(x) both = Concat<axis=0>(a, b) y = Concat<axis=0>(i, both) }""",
        a=np.array(["één", ""], object),
        b=np.array(["two" * 9000], object),
    )
    assert operators(assert_optimizes(model, {"x": np.array(["zéro"], object)})) == {"Concat": 1}


def test_sparse_initializers():
    model = parse("g (float[n,4] x) => (float[n,900] y) { i = Identity(x) y = MatMul(i, w) }")
    values = numpy_helper.from_array(np.float32([5, 6]), "w")
    indices = numpy_helper.from_array(np.int64([[0, 1], [3, 2]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4, 900]))
    result = assert_optimizes(model, {"x": X})
    assert result.graph.sparse_initializer == model.graph.sparse_initializer


def test_sequences():
    model = parse("""g (seq(float[2,4]) s, float[2,4] x) => (seq(float[2,4]) t, float[?,4] y) {
        i = Identity(s) t = SequenceInsert(i, x) j = Identity(t) y = ConcatFromSequence<axis=0>(j)
    }""")
    assert_optimizes(model, {"s": [X, -X], "x": X})


@pytest.mark.parametrize("given", [X, None])
def test_optionals(given):
    model = parse("""g (optional(float[2,4]) o, float[2,4] x) => (float[2,4] y) {
        i = Identity(x) has = OptionalHasElement(o)
        y = If(has) <then_branch = a () => (float[2,4] t) { v = OptionalGetElement(o) t = Add(v, i) },
                     else_branch = b () => (float[2,4] e) { e = Neg(i) }> }""")  # noqa: E501
    assert_optimizes(model, {"o": given, "x": X})


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
def test_a_scikit_learn_pipeline_with_maps_in_and_out(target):
    model = parse("""<ir_version: 8, opset_import: ["" : 15, "ai.onnx.ml" : 1]>
        g (map(string, float) row) => (string[n] label, seq(map(string, float)) odds) {
            x = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(row)
            i = Identity(x)
            s = ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[0.5, 3.0]>(i)
            best, p = ai.onnx.ml.LinearClassifier<classlabels_strings=["no", "yes"],
                coefficients=[1.0, -1.0, 2.0, 0.5], intercepts=[0.0, 1.0]>(s)
            label = Identity(best)
            c = Cast<to=1>(p)
            odds = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(c) }""")
    result = assert_optimizes(model, {"row": {"a": 1.5, "b": -2.0}}, target)
    assert result.graph.input == model.graph.input
    assert result.graph.output[1] == model.graph.output[1]


def test_nested_functions_in_any_order():
    header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    model = parse(f"""<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        g (float[n,4] x) => (float[n,4] y) {{ y = local.outer<slope=0.25>(a) a = local.outer(x) }}
        {header} outer <slope: float = 0.5> (v) => (r) {{
            r = local.inner<alpha: float = @slope>(i) i = Identity(v) }}
        {header} inner <alpha> (v) => (r) {{
            i = Identity(v) r = LeakyRelu<alpha: float = @alpha>(i) }}""")
    result = graphopt.optimize(model, strict=True).model
    assert "Identity" not in operators(result)
    np.testing.assert_equal(run(result, {"x": X}), [np.where(X < 0, X / 8, X)])


def test_names_that_are_missing_repeated_or_not_ascii():
    model = parse("""g (float["批量",4] "入力 :0") => (float["批量",4] "ß/☃") {
        "é" = Identity("入力 :0") a = Relu("é") "ß/☃" = Neg(a) }""")
    expected = run(model, {"入力 :0": X})
    model.graph.name = ""
    model.graph.node[1].name = model.graph.node[2].name = "twin"
    result = graphopt.optimize(model, strict=True).model
    assert operators(result) == {"Relu": 1, "Neg": 1}
    np.testing.assert_equal(run(result, {"入力 :0": X}), expected)


def test_empty_tensors():
    model = parse(
        """g (float[0,4] nothing, float[n,4] x) => (float[?,4] y, float[0,3] z) {
            i = Identity(nothing) e = Neg(empty)
            y = Concat<axis=0>(i, x, e, x) z = MatMul(i, w) }""",
        empty=np.zeros((0, 4), np.float32),
        w=normal(4, 3),
    )
    assert_optimizes(model, {"nothing": X[:0], "x": X})


def test_a_scalar_where_the_standard_asks_for_a_list_of_axes():
    model = parse("""g (float[n,4] x) => (float[n,4,1] y) <int64 last = {-1}> {
        t = Transpose(x) u = Unsqueeze(t, last) r = Relu(u) y = Transpose<perm=[1,0,2]>(r) }""")
    assert "Transpose" not in operators(assert_optimizes(model, {"x": X}))


def test_existing_quantization_stays():
    model = parse(
        """g (float[n,4] x) => (float[n,3] y) {
            q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) i = Identity(d)
            wq = QuantizeLinear(w, s, z) wd = DequantizeLinear(wq, s, z) y = MatMul(i, wd) }""",
        s=np.float32(0.05),
        z=np.int8(0),
        w=normal(4, 3),
    )
    assert operators(assert_optimizes(model, {"x": X}))["DequantizeLinear"] == 2


def test_a_quantization_annotation_keeps_its_weights():
    text = "g (float[n,4] x) => (float[n,4] y) { a = Relu(x) b = Identity(a) y = Relu(b) }"
    model = parse(text, scale=np.float32(0.1), spare=np.float32(0.2))
    note = model.graph.quantization_annotation.add(tensor_name="y")
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    result = assert_optimizes(model, {"x": X})
    assert list(result.graph.quantization_annotation) == [note]
    assert [tensor.name for tensor in result.graph.initializer] == ["scale"]
    assert graphopt.optimize(result).model == result


def test_a_custom_operator_passes_through_and_the_report_says_unchecked():
    model = parse("""<ir_version: 8, opset_import: ["" : 17, "acme" : 3]>
        g (float[n,4] x) => (float[n,4] y) { i = Identity(x) y = acme.Warp<gain=1.5>(i) }""")
    result = graphopt.optimize(model)
    [node] = result.model.graph.node
    assert (node.domain, node.attribute) == ("acme", model.graph.node[1].attribute)
    assert result.model.opset_import == model.opset_import
    assert result.report.model_check.verdict == "unchecked"


@pytest.mark.parametrize(
    "graph",
    ["g (float[2] x) => (float[2] x) {}", "g () => (float[2] w) <float[2] w = {1, 2}> {}"],
)
def test_a_graph_without_nodes(graph):
    result = graphopt.optimize(parse(graph), strict=True).model
    assert result.graph.output == parse(graph).graph.output


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs Gemm-29")
@pytest.mark.parametrize(("left", "product"), [("4", "3"), ("2,4,5", "2,5,3")])
def test_an_opset_that_onnx_runtime_lacks_keeps_true_shapes(left, product):
    graph = f"g (float[{left}] x) => (float[{product}] y) {{ y = Gemm<transA=1>(x, w) }}"
    model = parse(graph, opset=29, w=normal(4, 3))
    assert graphopt.optimize(model).model.graph.output == model.graph.output


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("external", [False, True])
def test_file_names_that_are_not_utf_8(external, tmp_path):
    text = "g (float[n,4] x) => (float[n,512] y) { a = Identity(x) y = MatMul(a, w) }"
    (tmp_path / "plain").mkdir()
    model = parse(text, w=normal(4, 512))
    onnx.save(model, tmp_path / "plain/m.onnx", save_as_external_data=external, location="w")
    folder = (tmp_path / "plain").rename(tmp_path / "caf\udce9")
    source = (folder / "m.onnx").rename(folder / "caf\udce9.onnx")

    result = graphopt.optimize(source, strict=True)
    result.save(folder / "out.onnx")
    assert graphopt.verify(source, folder / "out.onnx")
    if external:
        with pytest.raises(graphopt.InputError, match="UTF-8"):
            result.save(source)


def test_a_temporary_folder_that_is_not_utf_8_is_explained(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "caf\udce9")
    with pytest.raises(graphopt.InputError, match="change TMPDIR"):
        graphopt.optimize(parse("g (float[4] x) => (float[4] y) { y = Neg(x) }"))
