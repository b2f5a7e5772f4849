"""Grouping edits into the regions that have to land together."""

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from graphopt.files import walk
from graphopt.graph.dataflow import reads, upstream
from graphopt.plugins.diff.matching import Edit, Matching
from graphopt.plugins.diff.numbering import is_computed


class Regions:
    """The edits of a matching, in running order, with those that overlap merged."""

    def __init__(self, matching: Matching, *, share_old_nodes: bool) -> None:
        self._matching = matching
        self._position = {
            node: position for graph in matching.graphs for position, node in enumerate(graph or ())
        }
        groups = _connected(
            matching.edits, self._all_nodes if share_old_nodes else lambda edit: edit.nodes
        )
        graphs = {graph: position for position, graph in enumerate(matching.graphs.values())}
        self.edits = sorted(
            map(self._merged, groups), key=lambda edit: (graphs[graph_of(edit)], self._end(edit))
        )

    def joined(self, edits: Sequence[Edit]) -> Edit | None:
        """One edit that spans `edits` and the nodes between them, if each feeds a later one."""
        first, last = edits[0], edits[-1]
        if graph_of(first) is not graph_of(last):
            return None
        changed = {value for edit in edits for value in edit.replace.values()}
        copy = next(new for new, old in self._matching.graphs.items() if old is graph_of(last))
        assert copy is not None
        span = [
            node for node in copy if self._end(first) <= self._position[node] <= self._end(last)
        ]
        for node in span:
            if not changed.isdisjoint(reads(node)):
                changed.update(node.outputs)

        def source(value: ir.Value) -> ir.Value | None:
            return None if value in changed else self._matching.stand_in(value)

        replace = {old: new for edit in edits for old, new in edit.replace.items()}
        nodes, leaves = upstream(replace.values(), lambda v: is_computed(v) and not source(v))
        inner = {value for node in nodes for value in reads(node)}
        if inner.isdisjoint(first.replace.values()):
            return None
        outer = {old: new for old, new in replace.items() if new not in inner}
        return Edit(outer, nodes, {leaf: source(leaf) for leaf in leaves})

    def _all_nodes(self, edit: Edit) -> list[ir.Node]:
        """The nodes that come with `edit`, and those that go."""
        paired = self._matching.paired
        gone, _ = upstream(edit.replace, lambda value: value in edit.replace or value not in paired)
        return [*edit.nodes, *gone]

    def _merged(self, edits: list[Edit]) -> Edit:
        nodes = dict.fromkeys(node for edit in edits for node in edit.nodes)
        made = {value for node in nodes for value in node.outputs}
        leaves = {new: old for edit in edits for new, old in edit.leaves.items() if new not in made}
        replace = {old: new for edit in edits for old, new in edit.replace.items()}
        ordered, _ = upstream(replace.values(), made.__contains__)
        return Edit(replace, ordered, leaves)

    def _end(self, edit: Edit) -> int:
        producers = [value.producer() for value in edit.replace.values()]
        return max((self._position.get(node, -1) for node in producers if node), default=-1)


def graph_of(edit: Edit) -> ir.Graph:
    graph = next(iter(edit.replace)).graph
    assert graph is not None
    return graph


def swept(matching: Matching) -> dict[ir.Graph, list[ir.Node | ir.Value]]:
    """The nodes and weights of each graph that nothing used, and that the copy no longer has."""
    number = matching.numbering
    found: dict[ir.Graph, list[ir.Node | ir.Value]] = {}
    for new, old in matching.graphs.items():
        assert new is not None
        kept = {number[value] for value in walk.values(new)}
        kept.update(number[value] for value in matching.numbering.namesakes.values())
        lost = {
            value
            for value in walk.values(old)
            if not (value.uses() or value.is_graph_output() or value.is_graph_input())
            and number[value] not in kept
        }
        nodes = [node for node in old if lost.issuperset(node.outputs)]
        weights = [value for value in old.initializers.values() if value in lost]
        if nodes or weights:
            found[old] = [*nodes, *weights]
    return found


def _connected(
    edits: Sequence[Edit], nodes: Callable[[Edit], Iterable[ir.Node]]
) -> list[list[Edit]]:
    """Group the edits of one graph that have a node in common."""
    group_of = {edit: [edit] for edit in edits}
    holder: dict[tuple[ir.Graph, ir.Node], Edit] = {}
    for edit in edits:
        for node in nodes(edit):
            other = holder.setdefault((graph_of(edit), node), edit)
            small, large = sorted([group_of[edit], group_of[other]], key=len)
            if small is not large:
                large += small
                group_of.update(dict.fromkeys(small, large))
    return list({id(group): group for group in group_of.values()}.values())
