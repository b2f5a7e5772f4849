"""Reference definitions: operators spelled in standard ones, in a numerically stable way."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphopt.base.spelling import operator_name
from graphopt.graph.builder import Builder
from graphopt.graph.dataflow import nested

Spelling = Callable[[Builder, ir.Node], Sequence[ir.Value | None]]


@dataclass(frozen=True)
class Definition:
    op_type: str
    domain: str
    providers: tuple[str, ...] | None
    function: Spelling

    @property
    def name(self) -> str:
        return operator_name(self.domain, self.op_type)


def definition(
    op_type: str, *, domain: str = "", providers: Sequence[str] | None = None
) -> Callable[[Spelling], Definition]:
    """Make a definition of a function that drafts the outputs of a node from its inputs.

    If only some `providers` have a kernel, the definition stands in for it on the others. Where
    there is a kernel, the definition tells a wrong rewrite from a less accurate kernel.
    """
    having = None if providers is None else tuple(providers)
    return lambda function: Definition(op_type, domain, having, function)


class Definitions:
    """The definitions of a run, and which of them were used."""

    def __init__(self, definitions: Sequence[Definition], provider: str) -> None:
        self._by_operator = {(found.domain, found.op_type): found for found in definitions}
        self._provider = provider

    def available(self, nodes: Iterable[ir.Node]) -> dict[ir.Node, Definition]:
        """The definition of each of `nodes`, bodies included, that has one."""
        if not self._by_operator:
            return {}
        found = ((n, self._by_operator.get((n.domain, n.op_type))) for n in nested(nodes))
        return {node: known for node, known in found if known is not None}

    def stand_ins(self, nodes: Iterable[ir.Node]) -> dict[ir.Node, Definition]:
        """Those of `available` for which the provider has no kernel."""
        return {
            node: known
            for node, known in self.available(nodes).items()
            if known.providers is not None and self._provider not in known.providers
        }


def names_of(*groups: dict[ir.Node, Definition]) -> tuple[str, ...]:
    return tuple(sorted({known.name for group in groups for known in group.values()}))
