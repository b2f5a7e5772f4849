"""The record of what the driver proposed and what became of it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from graphopt.base.units import agreeing
from graphopt.check.evidence import Evidence
from graphopt.graph.change import Change
from graphopt.graph.constants import constant_tensor
from graphopt.graph.decline import Decline
from graphopt.rewrite.records import Drawing, Hint, NodeSketch, RewriteRecord

Identity = tuple[str, str, tuple[str, ...], tuple[str, ...]]
"""What tells a proposal from all others, in this run and in a replay of it."""

_HintKind = tuple[str, str, int | None, str]

_DRAWN_NODES, _DRAWN_KINDS = 40, 4
_NAMED_NODES = 8


def identity_of(pass_name: str, rule_name: str, change: Change) -> Identity:
    values = tuple(value.name or "" for value in change.replace)
    operators = tuple(node.op_type for node in (*change.removed, *change.added))
    return pass_name, rule_name, values, operators


@dataclass
class Journal:
    records: list[RewriteRecord] = field(default_factory=list)
    commits: list[Identity] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    hints: list[Hint] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    """For each pass that was stopped, why."""
    _drawn: dict[tuple[str, str, str], set[object]] = field(default_factory=dict)
    _hinted: dict[tuple[_HintKind, ir.Node | None], None] = field(default_factory=dict)

    def record(
        self, identity: Identity, change: Change | None, evidence: Evidence, committed: bool
    ) -> None:
        pass_name, rule_name, _, _ = identity
        removed, added = (change.removed[::-1], change.added) if change else ([], [])
        record = RewriteRecord(
            id=len(self.records) + 1,
            pass_name=pass_name,
            rule=rule_name,
            verdict=evidence.verdict,
            committed=committed,
            nodes=[node.name or "" for node in removed[:_NAMED_NODES]],
            removed=dict(Counter(node.op_type for node in removed)),
            added=dict(Counter(node.op_type for node in added)),
            **_grounds(evidence),
        )
        drawn = self._drawn.setdefault((pass_name, rule_name, evidence.verdict), set())
        if change and record.kind not in drawn and len(drawn) < _DRAWN_KINDS:
            drawn.add(record.kind)
            record = replace(record, drawing=_drawing(change))
        self.records.append(record)
        if committed and change is not None:
            self.commits.append(identity)

    def amend(self, position: int, evidence: Evidence) -> None:
        """Give a record the evidence that came after it was made."""
        self.records[position] = replace(self.records[position], **_grounds(evidence))

    def note(self, text: str) -> None:
        if text:
            self.notes[text] = None

    def hint(self, pass_name: str, decline: Decline, at: ir.Node | None) -> None:
        self._hinted[(pass_name, decline.reason, decline.opset, decline.flags), at] = None

    def count_hints(self, pass_names: Sequence[str]) -> None:
        """Call this as their phase ends, before later passes take their patterns apart."""
        places: dict[_HintKind, list[str]] = defaultdict(list)
        for kind, node in self._hinted:
            if kind[0] in pass_names and (node is None or node.graph is not None):
                places[kind].append((node.name or "") if node else "")
        for (pass_name, reason, opset, flags), names in places.items():
            named = list(filter(None, names))[:_NAMED_NODES]
            message = f"{len(names)} {agreeing(reason, len(names))}"
            self.hints.append(Hint(pass_name, len(names), message, named, opset, flags))


def _grounds(evidence: Evidence) -> dict[str, Any]:
    return {
        "probes": evidence.samples,
        "error": evidence.error,
        "reason": evidence.reason,
        "definitions": list(evidence.definitions),
        "reproducer": evidence.reproducer,
        "method": evidence.method,
        "exceptions": list(evidence.exceptions),
        "left_out": list(evidence.left_out),
    }


def _drawing(change: Change) -> Drawing:
    labels = {new: old.name or "" for old, new in change.replace.items() if new.name is None}

    def label(value: ir.Value) -> str:
        if (tensor := constant_tensor(value)) is not None:
            return f"constant{list(tensor.shape.numpy())}"
        return value.name or labels.setdefault(value, f"new value {len(labels)}")

    def sketches(nodes: Sequence[ir.Node]) -> list[NodeSketch]:
        return [
            NodeSketch(
                node.op_type,
                [label(value) for value in node.inputs if value is not None],
                [label(value) for value in node.outputs if value.name != ""],
            )
            for node in nodes[-_DRAWN_NODES:]
        ]

    outputs = {
        old.name or "": label(new) for old, new in list(change.replace.items())[:_DRAWN_NODES]
    }
    return Drawing(sketches(change.removed[::-1]), sketches(change.added), outputs)
