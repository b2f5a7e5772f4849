"""The opset at which a run rewrites the model: its own, the user's, or the target's."""

import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.check.reference import Reference
from graphopt.graph.opset import upgrade_opset
from graphopt.ort.providers import require_opset


def at_requested_opset(model: ir.Model, version: int | None) -> ir.Model:
    if version is None or version == model.opset_imports.get(""):
        return model
    upgraded = upgrade_opset(model, version)
    require_opset(version)
    return upgraded


def at_targets_opset(reference: Reference, wanted: int | None) -> tuple[ir.Model, str]:
    """Raise the opset unasked only where the result can be checked, and as far as it loads.

    The text says why it went no further, if it fell short.
    """
    model = reference.model
    current = model.opset_imports.get("")
    if not (wanted and current and reference.samples):
        return model, ""
    obstacle = ""
    for version in range(wanted, current, -1):
        try:
            upgraded = upgrade_opset(model, version)
            failure = reference.load_failure(upgraded)
        except InputError as error:
            failure = str(error)
        if failure is None:
            return upgraded, obstacle and f"the opset goes no higher than {version}: {obstacle}"
        obstacle = failure
    return model, obstacle and f"the opset stays {current}: {obstacle}"
