import onnx
import pytest

import graphopt
from graphopt.files.load import load
from graphopt.graph.header import minimize_header
from graphopt.testing import parse

ML = "ai.onnx.ml"
ENCODER = f"y = {ML}.LabelEncoder <keys_floats = [1.0, {{}}], values_floats = [2.0, 3.0]> (x)"


def model_of(body, opset=13, inputs="float[2] x", functions=""):
    imports = f'"" : {opset}, "{ML}" : 5, "local" : 1'
    header = f"<ir_version: 11, opset_import: [{imports}]>"
    return parse(f"{header} g ({inputs}) => (float[2] y) {{ {body} }} {functions}")


def function(signature):
    return f'<domain: "local", opset_import: ["" : 13]> {signature} (v) => (r) {{ r = Relu(v) }}'


@pytest.mark.parametrize(
    ("model", "ir_version", "imports"),
    [
        (model_of("y = Relu(x)"), 7, {"": 13}),
        (model_of("y = Relu(x)", 7), 4, {"": 7}),
        (model_of("y = Relu(x)", 21), 10, {"": 21}),
        (model_of("y = Relu(x)", inputs="float[2] x, int4[2] idle"), 10, {"": 13}),
        (model_of("y = Relu(x)", inputs="float[2] x, optional(float[2]) idle"), 8, {"": 13}),
        (model_of(f"y = {ML}.Binarizer(x)"), 7, {"": 13, ML: 1}),
        (model_of(ENCODER.format(4.0)), 9, {"": 13, ML: 4}),
        (model_of("y = local.f(x)", functions=function("f")), 8, {"": 13, "local": 1}),
        (model_of("y = local.f(x)", functions=function("f <a: int = 1>")), 9, {"": 13, "local": 1}),
    ],
)
def test_the_header_is_the_lowest_that_the_contents_need(model, ir_version, imports):
    loaded = load(model)
    minimize_header(loaded)
    assert (loaded.ir_version, loaded.opset_imports) == (ir_version, imports)


@pytest.mark.parametrize(("second_key", "version"), [(4.0, 2), (1.0, 4)])
def test_classical_operators_follow_the_asked_opset_where_they_can(second_key, version):
    after = graphopt.optimize(model_of(ENCODER.format(second_key)), opset=13, strict=True).model
    assert {each.domain: each.version for each in after.opset_import} == {"": 13, ML: version}
    onnx.checker.check_model(after, full_check=True)


def test_a_function_with_annotations_survives_a_lower_ir_version():
    model = model_of("y = local.f(x)", functions=function("f"))
    model.functions[0].value_info.append(onnx.helper.make_tensor_value_info("r", 1, [2]))
    after = graphopt.optimize(model, strict=True).model
    assert (after.ir_version, len(after.functions)) == (8, 1)
    onnx.checker.check_model(after, full_check=True)


def test_metadata_does_not_hold_the_ir_version_up():
    model = model_of("y = Relu(x)", 18)
    model.graph.node[0].metadata_props.add(key="scope", value="block")
    after = graphopt.optimize(model).model
    assert after.ir_version == 8
    assert after.graph.node[0].metadata_props == model.graph.node[0].metadata_props
