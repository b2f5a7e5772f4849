"""Checks that need no numbers."""

from pathlib import Path

import onnx
import onnx_ir as ir

from graphopt.check.execute.context import Context
from graphopt.files import walk, wire
from graphopt.files.skeleton import to_skeleton
from graphopt.interface.ports import interface_differences


def structural_fault(
    original: ir.Model, result: ir.Model, path: Path, context: Context
) -> str | None:
    """What is wrong with `result`, saved at `path`, that is not wrong with `original`."""
    if differences := interface_differences(original, result):
        return "; ".join(differences)
    complaint = _checker_complaint(context.outline(path))
    return complaint if complaint and not _checker_complaint(to_skeleton(original).proto) else None


def _checker_complaint(proto: onnx.ModelProto) -> str | None:
    # The checker would look for the data of large weights, so it is shown empty ones.
    for tensor in walk.tensor_protos(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            wire.clear_reference(tensor)
            tensor.dims[:] = [0]
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        return f"onnx.checker refuses it: {' '.join(str(error).split())}"
    return None
