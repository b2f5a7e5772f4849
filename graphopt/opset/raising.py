"""Raises a model's opset.

onnx's own converter is not used: it needs the weights in memory, drops local functions and
metadata, and changes what Resize, Hardmax and GroupNormalization compute.
"""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from graphopt.base.errors import InputError
from graphopt.files.load import load
from graphopt.graph.dataflow import nested
from graphopt.opset.adapters import ADAPTERS
from graphopt.opset.step import DependsOnCaller, Step, Upgrade

OLDEST_OPSET = 7  # ONNX Runtime need not run older forms, so their upgrade could not be checked


def upgrade_opset(model: ir.Model, version: int) -> ir.Model:
    """A copy of `model` at opset `version`, with its value names kept and its weights unread.

    A local function stays one, unless its new spelling would differ from call to call.
    """
    current = model.opset_imports.get("", version)
    _check_range(version)
    upgraded = load(model)
    upgrade = Upgrade(model, upgraded, version)
    try:
        _adapt_graph(upgraded.graph, current, upgrade, None)
        for function in upgraded.functions.values():
            _adapt_graph(function.graph, function.opset_imports.get("", current), upgrade, function)
    except DependsOnCaller as error:
        return upgrade_opset(inlined(model, error.function), version)
    upgraded.opset_imports[""] = version
    for function in upgraded.functions.values():
        function.opset_imports[""] = version
    fitting = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    upgraded.ir_version = max(upgraded.ir_version, fitting)
    return load(upgraded) if upgrade.added_nodes else upgraded


def _check_range(version: int) -> None:
    newest = onnx.defs.onnx_opset_version()
    if version > newest:
        raise InputError(
            f"--opset {version} is newer than onnx {onnx.__version__} knows; "
            f"choose {newest} or lower"
        )


def _adapt_graph(
    graph: ir.Graph, current: int, upgrade: Upgrade, function: ir.Function | None
) -> None:
    for node in list(nested(graph)):
        if node.domain:
            continue
        step = Step(node, upgrade, function)
        if current < OLDEST_OPSET and _changed_between(node.op_type, current, OLDEST_OPSET):
            raise step.refusal(f"its form at opset {current} is too old")
        for version in range(current + 1, upgrade.version + 1):
            if adapter := ADAPTERS.get((node.op_type, version)):
                adapter(step)
        node.version = None


def _changed_between(op_type: str, older: int, newer: int) -> bool:
    known = onnx.defs.has(op_type, newer)
    return known and onnx.defs.get_schema(op_type, newer).since_version > older


def inlined(model: ir.Model, only: ir.OperatorIdentifier | None = None) -> ir.Model:
    """A copy of `model` with its functions inlined, or `only` one of them."""
    copy = load(model)
    # A function may import another version, but only one that spells its operators the same way.
    for function in copy.functions.values():
        function.opset_imports.update(copy.opset_imports)
    InlinePass(criteria=only and (lambda function: function.identifier() == only))(copy)
    if only:
        copy.functions.pop(only, None)
    return load(copy)
