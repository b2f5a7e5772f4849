"""Small models for what no registry says: the opsets, IR versions and settings that work."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Feature = tuple[str, str]

_ORT = "com.microsoft"
_FEEDS = {"x": np.ones((1, 64), np.float32), "ids": np.zeros(1, np.int64)}


def write_probes(folder: Path) -> dict[str, Feature]:
    """The feature that each file tries, by its stem."""
    features = {}
    for number, (feature, model) in enumerate(_probes()):
        onnx.save(model, folder / f"{number}.onnx")
        np.savez(folder / f"{number}.npz", **_FEEDS)
        features[str(number)] = feature
    return features


def _probes() -> Iterator[tuple[Feature, onnx.ModelProto]]:
    same = helper.make_node("Cos", ["x"], ["y"])
    for version in range(8, onnx.IR_VERSION + 4):
        yield ("IR version", str(version)), _model(same, ir_version=version)
    for version in range(17, onnx.defs.onnx_opset_version() + 6):
        # An operator that has not changed since, so that only the import is tried.
        node = helper.make_node("Sigmoid", ["x"], ["y"])
        yield ("opset ai.onnx", str(version)), _model(node, imports={"": version})
    for version in range(3, 9):
        yield ("opset ai.onnx.ml", str(version)), _model(same, imports={"ai.onnx.ml": version})
    sizes = {"num_heads": 2, "rotary_embedding_dim": 8}
    node = helper.make_node("RotaryEmbedding", ["q", "c", "c"], ["y"], **sizes)
    arrays = {"q": np.ones((1, 3, 32), np.float32), "c": np.ones((1, 3, 4), np.float32)}
    yield ("RotaryEmbedding-23", "rotary_embedding_dim"), _model(node, {"": 23}, **arrays)
    for bits in (2, 4, 8):
        levels, scales = np.zeros((2, 2, 4 * bits), np.uint8), np.ones(4, np.float32)
        settings = {"domain": _ORT, "bits": bits, "block_size": 32}
        node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], K=64, N=2, **settings)
        yield (f"{_ORT}::MatMulNBits", f"bits={bits}"), _model(node, w=levels, s=scales)
        node = helper.make_node("GatherBlockQuantized", ["w", "ids", "s", "z"], ["y"], **settings)
        zeros = np.zeros((2, max(bits // 4, 1)), np.uint8)
        model = _model(node, w=levels.reshape(2, -1), s=scales.reshape(2, 2), z=zeros)
        yield (f"{_ORT}::GatherBlockQuantized", f"bits={bits}"), model


def _model(node, imports=None, ir_version=8, **weights) -> onnx.ModelProto:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in _FEEDS.items()
    ]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    opsets = {"": 17, _ORT: 1} | (imports or {})
    return helper.make_model(
        helper.make_graph([node], "probe", inputs, [output], tensors),
        opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
        ir_version=ir_version,
    )
