"""onnxsim as a pass. Each region that it changes is checked like any other rewrite."""

import math
from importlib.util import find_spec

import onnx

from graphopt import InputError, Phase, model_pass
from graphopt.toolkit import Worker

_EIGHT_BIT = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
# onnxsim would otherwise expand ConstantOfShape and Tile into tensors of any size.
_LARGEST_EXPANSION = "32KB"
# It loads ONNX Runtime, prints, and can crash.
_WORKER = Worker("onnxsim")


def onnxsim(model: onnx.ModelProto, *, skip: tuple[str, ...] = ()) -> onnx.ModelProto:
    """`skip` names optimizers of onnxsim to leave out."""
    if find_spec("onnxsim") is None:
        raise InputError("--enable onnxsim needs onnxsim; run: pip install onnxsim")
    input_count = len(model.graph.input)
    hidden = _hide_weights(model.graph)
    simplified = _WORKER.call(math.inf, _simplified, model.SerializeToString(), list(skip))
    result = onnx.load_model_from_string(simplified)
    del result.graph.input[input_count:]
    result.graph.initializer.extend(hidden)
    return result


def _simplified(model: bytes, skip: list[str]) -> bytes:
    try:
        from onnxsim import simplify

        result, _ = simplify(
            onnx.load_model_from_string(model),
            certify=False,
            skipped_optimizers=skip,
            tensor_size_threshold=_LARGEST_EXPANSION,
        )
    except Exception as error:  # Its own exceptions might not survive pickling.
        raise RuntimeError(f"onnxsim failed: {error}") from None
    return bytes(result.SerializeToString())


def _hide_weights(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Turn into plain inputs the weights that must not be folded: overridable and quantized ones.

    Folding a dequantization keeps the numbers, so no check would object to it.
    """
    inputs = {info.name for info in graph.input}
    quantized = {node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    hidden = []
    for position, weight in reversed(list(enumerate(graph.initializer))):
        is_packed = weight.data_type in _EIGHT_BIT and len(weight.dims) > 1
        if weight.name in inputs or weight.name in quantized or is_packed:
            hidden.append(graph.initializer.pop(position))
    graph.input.extend(
        onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        for weight in hidden
        if weight.name not in inputs
    )
    return hidden


ONNXSIM = model_pass(
    "onnxsim",
    onnxsim,
    description="Run onnxsim, and keep those of its changes that check out",
    phase=Phase.FOLD,
)
