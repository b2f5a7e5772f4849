"""Reference definitions: operators decomposed into standard ones, in a numerically stable way."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphopt.base.spelling import operator_name
from graphopt.graph.builder import Builder
from graphopt.graph.dataflow import nested

Decomposition = Callable[[Builder, ir.Node], Sequence[ir.Value | None]]


@dataclass(frozen=True)
class Definition:
    op_type: str
    domain: str
    providers: tuple[str, ...] | None
    function: Decomposition
    prepacked: Sequence[int] = ()

    @property
    def name(self) -> str:
        return operator_name(self.domain, self.op_type)


def definition(
    op_type: str,
    *,
    domain: str = "",
    providers: Sequence[str] | None = None,
    prepacked: Sequence[int] = (),
) -> Callable[[Decomposition], Definition]:
    """Make a definition of a function that drafts the outputs of a node from its inputs.

    If only some `providers` have a kernel, the definition stands in for it on the others. Where
    there is a kernel, the definition tells a wrong rewrite from a less accurate kernel.
    `prepacked` are the inputs that the kernel reads rightly only as initializers.
    """
    having = None if providers is None else tuple(providers)
    return lambda function: Definition(op_type, domain, having, function, prepacked)


class Definitions:
    """The definitions of a run. One stands in where the provider has no kernel."""

    def __init__(self, definitions: Sequence[Definition], provider: str) -> None:
        self._by_operator = {(found.domain, found.op_type): found for found in definitions}
        self._provider = provider

    def of(self, node: ir.Node, *, stand_in: bool = True) -> Definition | None:
        known = self._by_operator.get((node.domain, node.op_type))
        if known is None or not stand_in:
            return known
        return None if known.providers is None or self._provider in known.providers else known

    def names(self, nodes: Iterable[ir.Node], *, stand_in: bool = True) -> tuple[str, ...]:
        found = (self.of(node, stand_in=stand_in) for node in nested(nodes))
        return tuple(sorted({known.name for known in found if known}))

    def has_vendor_kernel(self, nodes: Iterable[ir.Node]) -> bool:
        """Whether one of `nodes` runs here by a kernel that only some providers have."""
        found = (self.of(node, stand_in=False) for node in nested(nodes))
        return any(known and self._provider in (known.providers or ()) for known in found)
