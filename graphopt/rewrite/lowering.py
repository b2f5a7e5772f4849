"""Lowers a model's opset: expand what is too new, then respell the rest."""

from collections.abc import Callable, Sequence

import onnx
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.check.definitions import Definition
from graphopt.files.load import load
from graphopt.graph.builder import Builder
from graphopt.graph.dataflow import nested
from graphopt.graph.decline import Decline
from graphopt.graph.editor import Editor
from graphopt.opset.decompositions import SPELLINGS
from graphopt.opset.lowering import LOWEST_OPSET, cannot_lower, respell
from graphopt.opset.raising import inlined, upgrade_opset
from graphopt.rewrite.proposal import as_rewrite, resolve

_Spelling = Callable[[Builder, ir.Node], Sequence[ir.Value | None] | None]
_GROUP_NORM_BY_CHANNEL = 21


def lower_opset(model: ir.Model, version: int, definitions: Sequence[Definition]) -> ir.Model:
    """A copy of `model` at the older opset `version`, with its functions inlined."""
    if version < LOWEST_OPSET:
        raise InputError(f"--opset {version} is too old; choose {LOWEST_OPSET} or higher")
    if any(node.op_type == "GroupNormalization" for node in nested(model.graph)):
        model = upgrade_opset(model, max(model.opset_imports[""], _GROUP_NORM_BY_CHANNEL))
    editor = Editor(inlined(model))
    spellings = _spellings(editor.model.opset_imports[""], version, definitions)
    pending = list(nested(editor.model.graph))[::-1]
    while pending:
        node = pending.pop()
        if node.graph is None or node.domain:
            continue
        if node.op_type in spellings:
            pending += _expand(editor, node, spellings[node.op_type], version)
        elif not onnx.defs.has(node.op_type, version):
            raise cannot_lower(node, version, "the operator does not exist there")
    editor.finish()
    return respell(load(editor.model), version)


def _spellings(
    current: int, version: int, definitions: Sequence[Definition]
) -> dict[str, _Spelling]:
    def is_too_new(op_type: str) -> bool:
        is_changed = op_type == "GroupNormalization" and version < _GROUP_NORM_BY_CHANNEL
        return is_changed or not onnx.defs.has(op_type, version)

    found: dict[str, _Spelling] = {
        name: spell for name, (since, spell) in SPELLINGS.items() if version < since <= current
    }
    standard = (known for known in definitions if not known.domain)
    return found | {
        known.op_type: known.function for known in standard if is_too_new(known.op_type)
    }


def _expand(editor: Editor, node: ir.Node, spell: _Spelling, version: int) -> list[ir.Node]:
    """Put its spelling in the place of `node`, and return the nodes that came."""
    builder = Builder(editor.model, editor.shapes)
    try:
        results = spell(builder, node)
    except Decline as decline:
        raise cannot_lower(node, version, decline.reason) from None
    if results is None:
        return []
    assert node.graph is not None
    rewrite = as_rewrite(list(results), node)
    rewrite.remove = [node]
    change = resolve(rewrite, node.graph, builder, [], builder._drafts)
    editor.commit(change)
    return list(change.added)
