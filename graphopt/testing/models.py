"""Small models from text."""

from collections import Counter

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike

from graphopt.base.types import Array
from graphopt.files import walk


def parse(graph: str, /, opset: int = 17, **weights: ArrayLike) -> onnx.ModelProto:
    """A model from ONNX's text syntax, with or without its header. Each keyword adds a weight."""
    ir_version = 8 if opset < 19 else 10 if opset < 23 else 11
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]>'
    has_header = "opset_import" in graph.partition("=>")[0]
    model = onnx.parser.parse_model(graph if has_header else header + graph)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def normal(*shape: int, seed: int = 0, dtype: DTypeLike = np.float32) -> Array:
    """Seeded values from the standard normal distribution."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def operators(model: onnx.ModelProto) -> Counter[str]:
    """How often each operator occurs, in bodies and functions too. Constants are left out."""
    counts = Counter(node.op_type for body in walk.body_protos(model) for node in body.node)
    del counts["Constant"]
    return counts
