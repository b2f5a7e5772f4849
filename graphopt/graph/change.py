"""A proposal, worked out into the nodes that go and the nodes that come."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True, eq=False)
class Change:
    """`seen` and `downstream` make it right. `unused` is what it was asked to remove."""

    graph: ir.Graph
    replace: dict[ir.Value, ir.Value]
    added: list[ir.Node]
    removed: list[ir.Node]
    seen: list[ir.Node]
    downstream: Sequence[ir.Node] = ()
    unused: Sequence[ir.Node | ir.Value] = ()
    tentative: bool = False
    error: float | None = None
    in_place: bool = False

    @property
    def is_empty(self) -> bool:
        return not self.replace and not self.unused


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def is_draft(value: ir.Value) -> bool:
    return value.graph is None


def can_become_output(value: ir.Value, graph: ir.Graph | None) -> bool:
    """Whether an output of `graph` can be `value` itself, under the output's name."""
    return value.producer() is not None and value.graph is graph and not value.is_graph_output()
