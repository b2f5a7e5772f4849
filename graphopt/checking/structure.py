"""Checks that need no numbers."""

import onnx
import onnx_ir as ir

from graphopt.model import walk, wire
from graphopt.model.interface import interface_differences
from graphopt.model.skeleton import to_skeleton


def structural_fault(original: ir.Model, result: ir.Model) -> str | None:
    """What is wrong with `result` that is not wrong with `original`."""
    if differences := interface_differences(original, result):
        return "; ".join(differences)
    complaint = _checker_complaint(result)
    return complaint if complaint and not _checker_complaint(original) else None


def _checker_complaint(model: ir.Model) -> str | None:
    proto, _ = to_skeleton(model)
    # The checker would look for the data of large weights, so it is shown empty ones.
    for tensor in walk.tensor_protos(proto):
        if wire.list_index(tensor) is not None:
            wire.clear_reference(tensor)
            tensor.dims[:] = [0]
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        return f"onnx.checker refuses it: {' '.join(str(error).split())}"
    return None
