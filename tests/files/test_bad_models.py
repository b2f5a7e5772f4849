import contextlib
import io
import pickle
import random
import zipfile

import onnx
import pytest
from onnx import helper

from graphopt.base.errors import InputError
from graphopt.files import limits
from graphopt.files.load import load
from graphopt.files.save import to_proto

HEADER = '<ir_version: 8, opset_import: ["" : 17, "local" : 1]> g (float[2] x) => (float[2] y)'


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, "")
    return buffer.getvalue()


def refusal(source):
    with pytest.raises(InputError) as caught:
        load(source)
    message = str(caught.value)
    assert "\n" not in message
    assert "; " in message, "a remedy follows the cause"
    return message


def function(name, body):
    return f'<domain: "local", opset_import: ["" : 17, "local" : 1]> {name} (a) => (b) {{ {body} }}'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (zipped("archive/data.pkl"), "torch.onnx.export"),
        (zipped("x.npy"), "--inputs"),
        (pickle.dumps({}), "never loaded"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"\x1c\0\0\0TFL3\0\0", "TFLite"),
        (b"\x14\0\0\0ORTM\0\0", ".ort file"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"hello, world", "not an ONNX model"),
        (b"\x08\x08", "not an ONNX model"),
        (HEADER.encode() + b"{ y = Relu(x ", "not valid ONNX text"),
        (HEADER.encode() + b"\n# \xe9", "line 2 is not UTF-8"),
        (HEADER.encode() + b"{ y = If(x) <then_branch = g () => () " * 50_000, "nested brackets"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_other_files_are_named(content, cause, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "m.onnx")


def test_a_folder_or_a_missing_file(tmp_path):
    assert "no such file" in refusal(tmp_path / "m.onnx")
    (tmp_path / "M.ONNX").touch()
    assert "M.ONNX" in refusal(tmp_path)


def test_every_truncation_is_refused(make_model, tmp_path):
    data = make_model(size=17).SerializeToString()
    for length in [*range(120), *range(len(data) - 200, len(data))]:
        (tmp_path / "m.onnx").write_bytes(data[:length])
        assert refusal(tmp_path / "m.onnx")


def test_a_corrupt_file_is_refused_or_can_be_written_again(make_model, tmp_path):
    data = make_model(size=17).SerializeToString()
    places = [*range(110), *range(len(data) - 170, len(data))]
    generator = random.Random(0)
    loaded = 0
    for _ in range(600):
        corrupt = bytearray(data)
        corrupt[generator.choice(places)] = generator.randrange(256)
        (tmp_path / "m.onnx").write_bytes(corrupt)
        model = None
        with contextlib.suppress(InputError):
            model = load(tmp_path / "m.onnx")
        if model is not None:
            assert to_proto(model).HasField("graph")
            loaded += 1
    assert 0 < loaded < 600


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{ a = Add(x, y) y = Relu(a) }", "cycle"),
        ("{ y = Relu(y) }", "cycle"),
        ("{ y = If(x) <then_branch = t () => (a) { a = Neg(y) }, else_branch = e () => (b) { b = Neg(x) }> }", "cycle"),  # noqa: E501
        ("{ y = Relu(ghost) }", "nothing computes 'ghost'"),
        ("{ z = Relu(x) }", "output 'y'"),
        ("{ y = Relu(x) y = Neg(x) }", "'y' is defined twice"),
        ("{ y = Add(x) }", "cannot have 1 inputs"),
        ("{ y = Cast(x) }", "lacks the attribute 'to'"),
        ("{ y = Softmax<axis=1.5>(x) }", "wrong type"),
        ("<float[1000000,1000000] w = {1}> { y = Add(x, w) }", "does not fit its shape"),
        ("{ y = local.f(x) }" + function("f", "b = local.f(a)"), "calls itself"),
    ],
)  # fmt: skip
def test_broken_graphs(text, cause):
    assert cause in refusal(onnx.parser.parse_model(HEADER + text))


def test_versions_from_the_future(make_model):
    model = make_model()
    model.ir_version = 99
    assert "IR version 99 is newer" in refusal(model)
    model.opset_import[0].version = 99
    assert "opset 99 of ai.onnx is newer" in refusal(model)


def test_what_cannot_be_kept_is_refused_by_name(make_model):
    model = make_model()
    model.training_info.add()
    assert "training_info" in refusal(model)
    model = make_model()
    model.graph.node[0].attribute.append(helper.make_attribute("table", onnx.SparseTensorProto()))
    assert "sparse attribute 'table'" in refusal(model)


def test_functions_that_multiply_are_counted_as_inlined():
    twice = [function(f"f{n}", f"t = local.f{n + 1}(a) b = local.f{n + 1}(t)") for n in range(40)]
    text = HEADER + "{ y = local.f0(x) }" + "".join(twice) + function("f40", "b = Relu(a)")
    assert "too many nodes" in refusal(onnx.parser.parse_model(text))


@pytest.mark.parametrize("depth", [limits.MAX_NESTING, limits.MAX_NESTING + 1])
def test_nesting_is_limited(depth, tmp_path):
    body = "y0 = Relu(x)"
    for n in range(depth):
        body = f"y{n + 1} = local.Wrap(x) <body = g () => (float[2] y{n}) {{ {body} }}>"
    model = onnx.parser.parse_model(f"{HEADER} {{ {body} y = Neg(y{depth}) }}")
    onnx.save(model, tmp_path / "m.onnx")
    if depth > limits.MAX_NESTING:
        assert "nested subgraphs" in refusal(tmp_path / "m.onnx")
    else:
        assert len(list(load(tmp_path / "m.onnx").graph.all_nodes())) == depth + 2


@pytest.fixture
def external(make_model, tmp_path):
    (tmp_path / "folder").mkdir()
    path = tmp_path / "folder" / "m.onnx"
    onnx.save(make_model(), path, save_as_external_data=True, location="w.bin")
    return path


def test_external_data_that_is_short_a_pointer_or_missing(external):
    data = external.with_name("w.bin")
    data.write_bytes(data.read_bytes()[:-1])
    assert "too short" in refusal(external)
    data.write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refusal(external)
    data.unlink()
    assert "w.bin is missing" in refusal(external)
    assert "pass the model's path" in refusal(onnx.load(external, load_external_data=False))


@pytest.mark.parametrize("location", ["../w.bin", "a/../../w.bin", "..\\w.bin", "{}/w.bin"])
def test_external_data_outside_the_folder(location, external, tmp_path):
    external.with_name("w.bin").rename(tmp_path / "w.bin")
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    external.write_bytes(model.SerializeToString())
    assert "outside the model's folder" in refusal(external)


@pytest.mark.parametrize(("nodes", "attributes"), [(40, 40), (2, 700)])
def test_a_flood_of_attributes_is_refused_before_it_is_parsed(
    nodes, attributes, tmp_path, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 1000)
    model = onnx.parser.parse_model(HEADER + "{ y = Relu(x) }")
    for _ in range(nodes):
        model.graph.node.add().attribute.extend([onnx.AttributeProto()] * attributes)
    onnx.save(model, tmp_path / "m.onnx")
    assert "too many nodes, attributes and weights" in refusal(tmp_path / "m.onnx")
