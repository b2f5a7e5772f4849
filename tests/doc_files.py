"""Tiny models and samples, under the names that the examples in the docs use."""

from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from tests import decoders, hub_models
from tests.gpu.networks import residual_block
from tests.passes.test_padding import encoder
from tests.support import normal, parse

WIDTH = 64
GROUP_NORM = Path(__file__).parent / "passes/fuse/torch_group_norm.onnxtxt"


def arithmetic(batch="batch"):
    """Has something to do for each plugin in the docs."""
    return parse(f"""g (float[{batch},4] x) => (float[{batch},4] y) <float three = {{3}}> {{
        a = Div(x, three)  b = Sum(a, x)  c = LeakyRelu<alpha = 0.0>(b)  d = Sin(c)  y = Relu(d)
    }}""")


def dense():
    """Has weights to quantize, and a top class that rounding does not change."""
    graph = f"""g (float[batch,{WIDTH}] x) => (float[batch,{WIDTH}] y) {{
        product = MatMul(x, w)  same = Identity(product)  y = Add(same, b) }}"""
    return parse(graph, w=normal(WIDTH, WIDTH) / 8, b=np.eye(WIDTH, dtype=np.float32)[0] * 9)


def convolutional():
    graph = """g (float[1,3,8,8] x) => (float[1,16,1,1] y) {
        c = Conv<pads = [1,1,1,1]>(x, w)  r = Relu(c)  y = GlobalAveragePool(r) }"""
    return parse(graph, w=normal(16, 3, 3, 3))


def detector():
    return parse("""g (float[N,4] x) => (float[N,4] boxes, float[N,4] scores) {
        boxes_raw = Abs(x)  scores_raw = Neg(x)  boxes = Tanh(boxes_raw)
        sigmoid_out = Sigmoid(scores_raw)  scores = Identity(sigmoid_out) }""")


def merged():
    graph = f"""g (float[batch,{WIDTH}] x, bool[1] use_cache_branch) => (float[batch,{WIDTH}] y) {{
        y = If(use_cache_branch) <
            then_branch = later () => (a) {{ t = Tanh(x)  a = MatMul(t, w) }},
            else_branch = first () => (b) {{ b = MatMul(x, w) }}> }}"""
    return parse(graph, w=normal(WIDTH, WIDTH) / 8)


def _model(make, **options):
    return lambda path: onnx.save(make(**options), path)


def _arrays(**arrays):
    return lambda path: np.savez(path, **arrays)


def _samples(make, seeds):
    def write(folder):
        folder.mkdir()
        for seed in seeds:
            np.savez(folder / f"{seed}.npz", **make(seed))

    return write


def _texts(count, seed):
    return lambda path: path.write_text("\n".join(hub_models.sentences(count, seed)))


def _photos(folder):
    folder.mkdir()
    for seed in range(4):
        pixels = np.random.default_rng(seed).integers(0, 256, (10, 12, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{seed}.png")


def _rows(seed):
    return {"x": normal(8, WIDTH, seed=seed)}


_BY_NAME = {
    "a.onnx": _model(arithmetic),
    "after.onnx": _model(arithmetic),
    "b.onnx": _model(arithmetic),
    "before.onnx": _model(arithmetic),
    "classifier.onnx": _model(encoder, head="mean"),
    "decoder_model_merged.onnx": _model(merged),
    "detector.onnx": _model(detector),
    "embedder.onnx": _model(encoder, head="tokens"),
    "fixed.onnx": _model(arithmetic, batch=1),
    "flan-t5-small/": hub_models.translator,
    "group_norm.onnx": _model(lambda: onnx.parser.parse_model(GROUP_NORM.read_text("utf-8"))),
    "inputs.npz": _arrays(x=normal(2, 4)),
    "model.onnx": _model(arithmetic),
    "more_samples/": _samples(_rows, range(4, 6)),
    "other.onnx": _model(dense),
    "other.txt": _texts(16, seed=1),
    "photos/": _photos,
    "prompts/": _samples(lambda seed: decoders.prompt([[1] * 6], seed), range(4)),
    "prompts.txt": _texts(16, seed=0),
    "resnet50.onnx": _model(convolutional),
    "sample.npz": _arrays(**_rows(0)),
    "samples/": _samples(_rows, range(4)),
    "sentences.txt": _texts(16, seed=0),
    "smollm2/": hub_models.language_model,
    "smollm2.onnx": _model(decoders.decoder),
    "step.npz": _arrays(**_rows(0), use_cache_branch=[False]),
    "unet.onnx": _model(residual_block),
}


def write_files(words):
    """Write each file that is among `words` into the working folder."""
    writers = dict(_BY_NAME)
    if {"sample.npz", "samples/"} & words:  # The page quantizes or times it.
        writers["model.onnx"] = _model(dense)
    for name in words & writers.keys():
        writers[name](Path(name))
