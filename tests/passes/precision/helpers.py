from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support import random_feeds, run

IN_HALF = {"float16": True, "pass_options": {"float16.arithmetic": True}}


def case(name):
    """A model of `cases/`, the input that shows its fault, and its calibration sample."""
    stem = Path(__file__).parent / "cases" / name
    files = (stem.with_suffix(suffix) for suffix in (".npz", ".calibration.npz"))
    feeds = [dict(np.load(file)) for file in files if file.exists()] or [None]
    return onnx.parser.parse_model(stem.with_suffix(".onnxtxt").read_text()), feeds[0], feeds[-1]


def samples(model, count=8, seed=0, sizes=(4, 6)):
    return [random_feeds(model, sizes, seed + number) for number in range(count)]


def sqnr(before, after, inputs):
    exact, lossy = (
        np.concatenate([run(model, feeds)[0].ravel() for feeds in inputs]).astype(float)
        for model in (before, after)
    )
    return 10 * np.log10(np.square(exact).sum() / np.square(exact - lossy).sum())


def in_half(model):
    """A float32 model that rounds wherever `model` has float16. It shares no code with graphopt."""
    model = onnx.shape_inference.infer_shapes(model)
    graph, nodes = model.graph, []
    half = {v.name for v in graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT16}
    graph.ClearField("value_info")
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for node in graph.node:
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
        copy = nodes[-1]
        for at, name in ((at, name) for at, name in enumerate(node.output) if name in half):
            copy.output[at] = f"{name}/wide"
            if node.op_type == "Cast":
                copy.attribute[0].i = TensorProto.FLOAT
            nodes.append(helper.make_node("Cast", [f"{name}/wide"], [f"{name}/half"], to=10))
            nodes.append(helper.make_node("Cast", [f"{name}/half"], [name], to=1))
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model
