"""The report of a run, and its JSON form."""

import enum
import json
import math
from collections import Counter
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.accuracy.generation import Generation
from graphopt.accuracy.metrics import Accuracy
from graphopt.base.spelling import operator_name
from graphopt.check.evidence import Evidence, RuntimeCheck
from graphopt.files import walk
from graphopt.rewrite.records import Hint, RewriteRecord

SCHEMA_VERSION = 1

_SHOWN_ELEMENTS = 64


@dataclass(frozen=True)
class Summary:
    """A model in figures. Nodes of bodies and functions count, and Constant nodes do not."""

    nodes: int
    bytes: int
    opset: int | None
    operators: dict[str, int]

    @staticmethod
    def of(model: ir.Model, size: int) -> "Summary":
        counts = Counter(operator_name(n.domain, n.op_type) for n in walk.all_nodes(model))
        del counts["Constant"]
        return Summary(
            counts.total(), size, model.opset_imports.get(""), dict(counts.most_common())
        )


@dataclass(frozen=True)
class Part:
    """One model of a folder."""

    before: Summary
    after: Summary
    model_check: Evidence
    accuracy: Accuracy | None


@dataclass
class Report:
    """`problems` names each plugin or pass that failed; the run went on without it.

    `oldest_onnxruntime` is the first release that loads the result, from 1.17 on, if any does.
    """

    target: str
    provider: str
    device: str
    passes: list[str]
    before: Summary
    after: Summary
    rewrites: list[RewriteRecord]
    model_check: Evidence
    hints: list[Hint] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    accuracy: Accuracy | None = None
    schema_version: int = SCHEMA_VERSION
    versions: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    runtimes: list[RuntimeCheck] = field(default_factory=list)
    oldest_onnxruntime: str | None = None
    models: dict[str, Part] = field(default_factory=dict)
    generation: list[Generation] = field(default_factory=list)

    def count(self, verdict: str) -> int:
        return sum(record.verdict == verdict for record in self.rewrites)

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": self.schema_version, **plain(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1) + "\n"


def plain(content: Any) -> Any:
    """`content` in the types that strict JSON has."""
    if type(content) in (str, int, bool):
        return content
    if is_dataclass(content):
        return plain({each.name: getattr(content, each.name) for each in fields(content)})
    if isinstance(content, dict):
        return {"pass" if k == "pass_name" else k: plain(v) for k, v in content.items()}
    if isinstance(content, list | tuple):
        return [plain(item) for item in content]
    if isinstance(content, np.ndarray):
        values = plain(content.ravel()[:_SHOWN_ELEMENTS].tolist())
        return {"dtype": str(content.dtype), "shape": list(content.shape), "first_values": values}
    if isinstance(content, float) and not math.isfinite(content):
        return str(content)
    return str(content) if isinstance(content, enum.Enum) else content
