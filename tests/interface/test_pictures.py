import json

import numpy as np
import onnx
import pytest
from PIL import Image

import graphopt
from graphopt import cli
from graphopt.base.options import Options
from graphopt.files.load import load
from graphopt.files.pictures import PICTURE_FORM, PictureForm
from graphopt.files.samples import read_samples
from tests.support import normal, operators, parse, run

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
NORMALIZED = {"image_mean": MEAN.tolist(), "image_std": STD.tolist()}
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
GREY = PIXELS[..., 0]


def network(pads=1, sizes="N,3,12,16", front="i = Identity(x)"):
    return parse(
        f"""g (float[{sizes}] x) => (float[N,8,?,?] y) {{
            {front} c = Conv <pads = {[pads] * 4}> (i, w, b) y = Relu(c) }}""",
        w=normal(8, 3, 3, 3),
        b=normal(8),
    )


def read(path, model=None, **options):
    loaded = load(model or network())
    loaded.graph.inputs[0].meta[PICTURE_FORM] = PictureForm.of(Options(**options))
    return [sample["x"] for sample in read_samples(path, loaded)]


def preprocessed(pixels):
    return ((pixels / 255 - MEAN) / STD).astype(np.float32).transpose(2, 0, 1)[None]


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)


def with_palette(path):
    picture = Image.frombytes("P", (16, 12), bytes(range(192)))
    picture.putpalette(PIXELS.tobytes())
    picture.save(path, transparency=bytes([255] * 192))


@pytest.mark.parametrize(
    ("name", "save", "clean"),
    [
        ("UPPER.PNG", Image.fromarray(PIXELS).save, PIXELS),
        ("a/b/deep.bmp", Image.fromarray(PIXELS).save, PIXELS),
        ("alpha.png", Image.fromarray(PIXELS).convert("RGBA").save, PIXELS),
        ("palette.png", with_palette, PIXELS),
        ("turned.png", turned, PIXELS),
        ("grey.png", Image.fromarray(GREY).save, np.dstack([GREY] * 3)),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA").save, np.dstack([GREY] * 3)),
        ("deep.png", Image.fromarray(GREY * np.uint16(257)).save, np.dstack([GREY] * 3)),
        ("deep.tif", Image.fromarray(GREY * np.uint16(257)).save, np.dstack([GREY] * 3)),
        ("print.tiff", Image.fromarray(PIXELS).convert("CMYK").save, PIXELS),
        ("wide.png", Image.fromarray(np.pad(PIXELS, ((0, 0), (5, 5), (0, 0)))).save, PIXELS),
    ],
)
def test_a_picture_as_people_keep_it_reads_as_its_clean_form(name, save, clean, tmp_path):
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    save(path)
    for stray in ("notes.txt", "Thumbs.db", ".DS_Store", "._UPPER.PNG"):
        (tmp_path / stray).write_text("stray")
    [sample] = read(tmp_path, **NORMALIZED)
    np.testing.assert_allclose(sample, preprocessed(clean), atol=1e-6)


def test_a_config_gives_the_normalization_and_an_open_size(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    config = NORMALIZED | {"size": {"height": 12, "width": 16}, "do_normalize": True}
    (path := tmp_path / "preprocessor_config.json").write_text(json.dumps(config), "utf-8-sig")
    [sample] = read(tmp_path, network(sizes="N,3,H,W"), image_config=path)
    np.testing.assert_allclose(sample, preprocessed(PIXELS), atol=1e-6)
    assert read(tmp_path, network(sizes="N,3,H,W"))[0].shape == (1, 3, 32, 32)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"include_top": True}, lambda x, mean, std: (x / 255 - mean) / std / std),
        ({"rescale_offset": True}, lambda x, mean, std: (x / 255 - 1 - mean) / std),
        ({"do_rescale": False, "offset": True}, lambda x, mean, std: (x - mean) / std),
        ({"do_flip_channel_order": True}, lambda x, mean, std: ((x / 255 - mean) / std)[..., ::-1]),
    ],
)
def test_a_key_that_changes_the_pixels_is_applied(keys, expected, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (path := tmp_path / "config.json").write_text(json.dumps(NORMALIZED | keys))
    floats = expected(PIXELS[None], *map(np.array, NORMALIZED.values()))
    floats = floats.transpose(0, 3, 1, 2).astype(np.float32)
    np.testing.assert_allclose(read(tmp_path, image_config=path)[0], floats, 1e-5, 1e-5)
    after = graphopt.optimize(network(), take_pixels="rgb", image_config=path).model
    [want], [got] = run(network(), {"x": floats}), run(after, {"x": PIXELS[None]})
    np.testing.assert_allclose(got, want, atol=1e-5 * want.max())


def test_a_key_that_cannot_be_applied_is_refused_by_name(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (path := tmp_path / "config.json").write_text(json.dumps(NORMALIZED | {"do_grayscale": True}))
    with pytest.raises(graphopt.InputError, match="do_grayscale"):
        graphopt.optimize(network(), take_pixels="rgb", image_config=path)
    path.write_text(json.dumps(NORMALIZED | {"size_divisor": 32}))
    assert graphopt.optimize(network(), take_pixels="rgb", image_config=path).report.model_check
    with pytest.raises(graphopt.InputError, match="size_divisor"):
        read(tmp_path, image_config=path)


def test_a_longest_edge_keeps_the_proportions(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    config = NORMALIZED | {"size": {"shortest_edge": 24, "longest_edge": 40}, "do_pad": True}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    assert read(tmp_path, network(sizes="N,3,H,W"), image_config=path)[0].shape == (1, 3, 24, 32)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--inputs photos", "b.jpg: the picture is damaged"),
        ("--image-mean 123.7,116.3,103.5", "scale of 0 to 1"),
        ("--image-std 0.2,0.2", "one number or three"),
        ("--image-config model.onnx", "model.onnx"),
        ("--take-pixels gbr", "rgb or bgr"),
    ],
)
def test_bad_input_is_named(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "model.onnx")
    (photos := tmp_path / "photos").mkdir()
    Image.fromarray(PIXELS).save(photos / "a.jpg")
    (photos / "b.jpg").write_bytes((photos / "a.jpg").read_bytes()[:-200])
    assert cli.run(["optimize", "model.onnx", "-o", "out.onnx", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("order", ["rgb", "bgr"])
@pytest.mark.parametrize("pads", [0, 1])
@pytest.mark.parametrize("is_last", [False, True])
def test_preprocessing_moves_into_the_model(order, pads, is_last):
    front = {"sizes": "N,12,16,3", "front": "i = Transpose <perm = [0, 3, 1, 2]> (x)"}
    model, options = network(pads, **front if is_last else {}), NORMALIZED | {"take_pixels": order}
    floats = {"x": preprocessed(PIXELS).transpose((0, 2, 3, 1) if is_last else (0, 1, 2, 3))}
    after = graphopt.optimize(model, strict=True, inputs=floats, **options).model
    pixels = {"x": PIXELS[None, ..., :: -1 if order == "bgr" else 1].copy()}
    np.testing.assert_allclose(run(after, pixels)[0], run(model, floats)[0], atol=1e-4)
    left = {"Transpose": 1, "Cast": 1, "Conv": 1, "Relu": 1}
    assert operators(after) == left | ({"Sub": 1} if pads else {})
    assert graphopt.verify(model, after, inputs=pixels, **options)
    assert not graphopt.verify(model, after, take_pixels=order)


def test_pictures_calibrate(tmp_path):
    for number in range(8):
        Image.fromarray(np.roll(PIXELS, number, 1)).save(tmp_path / f"{number}.JPG")
    report = graphopt.optimize(network(), int8="static", calibration=tmp_path, **NORMALIZED).report
    assert (report.accuracy.source, report.accuracy.layers[0].form) == ("held-out", "static")


@pytest.mark.parametrize(
    ("sizes", "stack"), [("1,3,12,16", (8,)), ("1,3,12,16", (8, 1)), ("N,3,12,16", (8, 2))]
)
def test_a_stack_is_taken_apart(sizes, stack, tmp_path):
    np.savez(path := tmp_path / "stack.npz", x=(stacked := normal(*stack, 3, 12, 16)))
    np.testing.assert_array_equal(
        np.ravel(found := read(path, network(sizes=sizes))), stacked.ravel()
    )
    assert len(found) == 8


def test_a_batch_is_one_input_but_many_calibration_samples():
    batch = {"x": normal(8, 3, 12, 16)}
    report = graphopt.optimize(network(), inputs=batch, int8="static", calibration=batch).report
    assert (report.model_check.given_samples, report.accuracy.samples) == (1, 2)
