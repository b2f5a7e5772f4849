"""What each release of ONNX Runtime loads, by a table made from its wheels."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import NamedTuple, Self

import onnx
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.spelling import operator_name
from graphopt.files import walk
from graphopt.graph.builder import Builder
from graphopt.graph.schemas import signature
from graphopt.rewrite.target import Target

STANDARD = "ai.onnx"


class Release(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @classmethod
    def named(cls, text: str) -> Self:
        """A patch release loads what its first one does."""
        if (found := re.fullmatch(r"v?(\d{1,3})\.(\d{1,3})(\.\S+)?", text.strip())) is None:
            raise InputError(f"cannot read --ort-version {text}; write X.Y, as in 1.20")
        return cls(int(found[1]), int(found[2]))

    @property
    def opset(self) -> int:
        known = range(1, onnx.defs.onnx_opset_version() + 1)
        return max(n for n in known if self.has(f"opset {STANDARD} {n}"))

    def has(self, feature: str) -> bool:
        return _table().since(feature) <= self


@dataclass(frozen=True)
class _Table:
    """`arrivals` has the release that brought each feature, of those that the oldest lacks."""

    oldest: Release
    arrivals: dict[str, Release]

    def since(self, feature: str) -> Release:
        return self.arrivals.get(feature, self.oldest)


_NEVER = Release(999, 0)


@cache
def _table() -> _Table:
    rows = (files(__package__) / "ort_releases.txt").read_text("utf-8").splitlines()[1:]
    arrivals: dict[str, Release] = {}
    for release, subject, *details in (row.split("\t") for row in rows):
        since = _NEVER if release == "never" else Release.named(release)
        arrivals |= {f"{subject} {detail}".strip(): since for detail in details or [""]}
    return _Table(arrivals.pop("oldest"), arrivals)


class Need(NamedTuple):
    """The oldest release that loads a model, and the feature for which no older one does."""

    release: Release
    feature: str

    @property
    def is_met_by_any(self) -> bool:
        return self.release != _NEVER


def oldest_release(model: Builder) -> Need:
    header = [f"IR version {model.model.ir_version}"]
    header += [f"opset {name or STANDARD} {n}" for name, n in model.model.opset_imports.items()]
    nodes = (feature for node in walk.all_nodes(model.model) for feature in _features(model, node))
    return max((Need(_table().since(each), each) for each in (*header, *nodes)), key=lambda n: n[0])


def held_to(target: Target, release: Release) -> Target:
    """`target`, without what `release` cannot load."""
    table = _table()
    if release < table.oldest:
        raise InputError(
            f"ONNX Runtime {release} is older than any that graphopt knows; "
            f"give --ort-version {table.oldest} or later, with both digits, as in '1.20'"
        )

    def limit(rw: Builder, node: ir.Node) -> str | None:
        name, *details = _features(rw, node)
        # Without a kernel an operator may load, and run as a slow decomposition.
        needed = (name, *details, f"{name} kernel")
        missing = next((each for each in needed if not release.has(each)), None)
        return missing and f"ONNX Runtime {release} has no {missing}"

    last_opsets = dict(target.last_opsets)
    for feature in table.arrivals:
        if (found := re.fullmatch(r"(\w+)-(\d+)", feature)) and not release.has(feature):
            name, last = found[1], int(found[2]) - 1
            if onnx.defs.has(name, last) and release.has(f"opset {STANDARD} {last + 1}"):
                last_opsets[name] = min(last, last_opsets.get(name, last))
    return replace(
        target,
        opset=target.opset and min(target.opset, release.opset),
        newest_opset=min(target.newest_opset or release.opset, release.opset),
        operators={name: limits for name, limits in target.operators.items() if release.has(name)},
        limits=(*target.limits, limit),
        last_opsets=last_opsets,
    )


def _features(rw: Builder, node: ir.Node) -> Iterator[str]:
    name = operator_name(node.domain, node.op_type)
    if formal := signature(node.op_type, node.domain, rw.model.opset_imports.get(node.domain, 1)):
        name = f"{name}-{formal.since}"
    yield name
    for kind, values in (("input", node.inputs), ("output", node.outputs)):
        for at, value in enumerate(values):
            if value is not None and value.name != "":
                yield f"{name} {kind}{at}"
                if (dtype := rw.shapes.dtype(value)) is not None:
                    yield f"{name} {kind}{at}={dtype.name.lower()}"
    for attribute in node.attributes.values():
        yield f"{name} {attribute.name}"
        if isinstance(attribute.value, int | str):
            yield f"{name} {attribute.name}={attribute.value}"
