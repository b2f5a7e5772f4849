"""Takes a model through the table, one opset at a time.

onnx's own converter is not used: it needs the weights in memory, drops local functions and
metadata, and changes what Resize, Hardmax and GroupNormalization compute.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from graphopt.base.errors import InputError
from graphopt.files import walk
from graphopt.files.load import copy_of, load
from graphopt.graph.builder import Builder, detach
from graphopt.graph.change import Change, is_draft, is_used
from graphopt.graph.dataflow import nested, upstream
from graphopt.graph.decline import Decline
from graphopt.graph.editor import Editor
from graphopt.graph.header import minimize_header
from graphopt.graph.schemas import signature
from graphopt.opset.signatures import require_types, type_error, with_older_signature
from graphopt.opset.step import Outputs, Step
from graphopt.opset.table import TABLE

LOWEST_OPSET = 11
OLDEST_OPSET = 7  # ONNX Runtime need not run older forms, so raising them could not be checked
_GO_HIGHER = "choose a higher --opset, or export the model at that opset"


def at_opset(
    model: ir.Model, opset: int, definitions: Mapping[str, Step] | None = None, domain: str = ""
) -> ir.Model:
    """A copy of `model` that imports `opset`, with its value names kept and its weights unread.

    `definitions` decompose the operators that the opset lacks, in preference to the table.
    Lowering inlines local functions. Raising inlines those whose step depends on the call.
    """
    is_lowered = opset < model.opset_imports.get(domain, opset)
    if is_lowered and not domain and opset < LOWEST_OPSET:
        raise InputError(f"--opset {opset} is too old; choose {LOWEST_OPSET} or higher")
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise InputError(
            f"--opset {opset} is newer than onnx {onnx.__version__} knows; choose {newest} or lower"
        )
    copy = _inlined(model) if is_lowered and model.functions else copy_of(model)
    try:
        _Conversion(copy, domain, opset, definitions or {}).run()
    except _DependsOnCall as error:
        return at_opset(_inlined(model, error.function), opset, definitions, domain)
    if is_lowered and (complaint := type_error(copy)) and not type_error(model):
        raise InputError(f"the model cannot be lowered to opset {opset}: {complaint}; {_GO_HIGHER}")
    return copy


class _DependsOnCall(Exception):
    def __init__(self, function: ir.Function) -> None:
        self.function = function.identifier()


class _Conversion:
    def __init__(
        self, model: ir.Model, domain: str, goal: int, definitions: Mapping[str, Step]
    ) -> None:
        self._model, self._domain, self._goal, self._definitions = model, domain, goal, definitions
        self._editor = Editor(model)
        self._graphs = walk.tops(model)
        imports = (graph.opset_imports for graph in self._graphs)
        self._start = next((each[domain] for each in imports if domain in each), goal)
        # For each node that a step added, how to name the user's node that it stands for.
        self._origins: dict[ir.Node, str] = {}

    def run(self) -> None:
        for opset in range(self._start + 1, self._goal + 1):
            self._step_up_to(opset)
        for opset in range(self._start, self._goal, -1):
            self._step_down_from(opset)
        self._import(self._goal)
        self._editor.quantization_notes.restore_weights()
        minimize_header(self._model)

    def _step_up_to(self, opset: int) -> None:
        self._import(opset)
        for node in self._changed_at(opset):
            added = self._apply(partial(self._up, opset), node)
            for new in added or [node]:
                self._apply(partial(require_types, opset - 1), new)

    def _step_down_from(self, opset: int) -> None:
        self._import(opset)
        pending = self._changed_at(opset)[::-1]
        while pending:
            node = pending.pop()
            added = self._apply(partial(self._down, opset), node)
            others = (new for new in nested(added) if new.op_type != node.op_type)
            pending += reversed([new for new in others if self._changes_at(new, opset)])
        self._import(opset - 1)
        for node in self._changed_at(opset):
            for new in self._apply(with_older_signature, node) or [node]:
                self._apply(partial(require_types, opset), new)

    def _up(self, opset: int, rw: Builder, node: ir.Node) -> Outputs:
        if not node.domain and opset <= OLDEST_OPSET:
            raise Decline(f"its form at opset {self._start} is too old")
        if (version := TABLE.get((node.domain, node.op_type, opset))) is None:
            raise Decline(f"graphopt does not know its version {opset}")
        return version.up(rw, node)

    def _down(self, opset: int, rw: Builder, node: ir.Node) -> Outputs:
        version = TABLE.get((node.domain, node.op_type, opset))
        older = signature(node.op_type, node.domain, opset - 1)
        if (older is None or older.is_deprecated) and node.op_type in self._definitions:
            with suppress(Decline):
                return self._definitions[node.op_type](rw, node)
        if version is not None:
            return version.down(rw, node)
        if older is None:
            raise Decline(f"the operator does not exist before opset {opset}")
        raise Decline(f"graphopt does not know its version {opset}")

    def _apply(self, step: Step, node: ir.Node) -> list[ir.Node]:
        """Put the step's answer in the place of `node`, and return the nodes that came."""
        rw = Builder(self._model, self._editor.shapes)
        try:
            results = step(rw, node)
        except Decline as decline:
            raise self._refusal(node, decline.reason) from None
        gone = [node] if isinstance(results, Sequence) else []
        if not isinstance(results, Mapping):
            pairs = zip(node.outputs, results or (), strict=False)
            results = {old: new for old, new in pairs if new is not None}
        replace = {old: new for old, new in results.items() if is_used(old)}
        added, _ = upstream(replace.values(), is_draft)
        detach([draft for draft in rw._drafts if draft not in added])
        if gone or replace:
            assert node.graph is not None
            self._origins.update(dict.fromkeys(nested(added), self._name(node)))
            self._editor.commit(Change(node.graph, replace, added, gone, [], (), (), False, None))
        return added

    def _changed_at(self, opset: int) -> list[ir.Node]:
        nodes = (node for graph in self._graphs for node in nested(graph))
        return [node for node in nodes if self._changes_at(node, opset)]

    def _changes_at(self, node: ir.Node, opset: int) -> bool:
        formal = node.domain == self._domain and signature(node.op_type, node.domain, opset)
        return bool(formal and formal.since == opset)

    def _import(self, opset: int) -> None:
        for graph in self._graphs:
            graph.opset_imports[self._domain] = opset

    def _name(self, node: ir.Node) -> str:
        own = f"the {node.op_type} node '{node.name or node.outputs[0].name}'"
        return self._origins.get(node, own)

    def _refusal(self, node: ir.Node, reason: str) -> Exception:
        for function in self._model.functions.values():
            if node in nested(function):
                return _DependsOnCall(function)
        verb, remedy = "brought", "export the model at that opset"
        if self._goal < self._start:
            verb, remedy = "lowered", _GO_HIGHER
        return InputError(
            f"{self._name(node)} cannot be {verb} to opset {self._goal}: {reason}; {remedy}"
        )


def _inlined(model: ir.Model, only: ir.OperatorIdentifier | None = None) -> ir.Model:
    """A copy of `model` with its functions inlined, or `only` one of them."""
    copy = load(model)
    # A function may import another version, but only one in which its operators are the same.
    for function in copy.functions.values():
        function.opset_imports.update(copy.opset_imports)
    InlinePass(criteria=only and (lambda function: function.identifier() == only))(copy)
    for identifier in [only] if only else list(copy.functions):
        copy.functions.pop(identifier, None)
    return load(copy)
