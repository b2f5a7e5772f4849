"""A proposal, worked out into the nodes that go and the nodes that come."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphopt.model.dataflow import nested, reads, upstream
from graphopt.rewrite.builder import Builder, detach
from graphopt.rewrite.proposal import InvalidRewrite, Rewrite


@dataclass(frozen=True, eq=False)
class Change:
    rewrite: Rewrite
    graph: ir.Graph
    replace: dict[ir.Value, ir.Value]
    added: list[ir.Node]
    removed: list[ir.Node]
    seen: list[ir.Node]

    @property
    def is_empty(self) -> bool:
        return not self.replace and not self.rewrite.remove


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def is_draft(value: ir.Value) -> bool:
    return value.graph is None


def resolve(
    rewrite: Rewrite,
    graph: ir.Graph,
    builder: Builder,
    seen: Sequence[ir.Node],
    drafts: Sequence[ir.Node],
) -> Change:
    """Work out `rewrite`. Drafts that it does not need are detached."""
    replace = {}
    for old, answer in rewrite.replace.items():
        if not isinstance(old, ir.Value) or old.graph is not graph:
            raise InvalidRewrite("it replaces something that is not a value of the visited graph")
        new = builder.value(answer)
        if new is not old and is_used(old) and not _only_names_an_output(old, new):
            replace[old] = new
    added, _ = upstream(replace.values(), is_draft)
    needed = set(added)
    if not needed <= set(drafts):
        raise InvalidRewrite("it uses a node that is neither in the graph nor drafted for it")
    detach([node for node in drafts if node not in needed])
    removed = _left_unused(replace, added, rewrite.remove)
    return Change(rewrite, graph, replace, added, removed, [*seen, *rewrite.shared])


def _only_names_an_output(old: ir.Value, new: ir.Value) -> bool:
    """Whether `old` is an Identity that committing would have to put back."""
    node = old.producer()
    if node is None or node.op_type != "Identity" or node.inputs[0] is not new:
        return False
    return old.is_graph_output() and not old.uses() and not can_become_output(new, old.graph)


def can_become_output(value: ir.Value, graph: ir.Graph | None) -> bool:
    """Whether an output of `graph` can be `value` itself, under the output's name."""
    return value.producer() is not None and value.graph is graph and not value.is_graph_output()


def _left_unused(
    replace: dict[ir.Value, ir.Value],
    added: Sequence[ir.Node],
    remove: Sequence[ir.Node | ir.Value],
) -> list[ir.Node]:
    """The nodes that nothing will use after the change, consumers first."""
    needed = {*replace.values(), *(value for node in added for value in reads(node))}
    gone: set[ir.Node] = set()

    def survives(value: ir.Value) -> bool:
        if value in needed:
            return True
        if value in replace:
            return False
        return value.is_graph_output() or any(use.node not in gone for use in value.uses())

    removed = []
    stack = [value.producer() for value in replace]
    stack += [item for item in remove if isinstance(item, ir.Node)]
    while stack:
        node = stack.pop()
        if node is not None and node not in gone and not any(map(survives, node.outputs)):
            removed.append(node)
            gone.update(nested([node]))
            stack += [value.producer() for value in reads(node)]
    for item in remove:
        if item not in gone if isinstance(item, ir.Node) else survives(item):
            raise InvalidRewrite(f"it removes {item.name!r}, which is still used")
        if isinstance(item, ir.Value) and item.is_graph_input():
            raise InvalidRewrite(f"it removes the input {item.name!r}")
    return removed
