"""Proposing the difference between the model and an edited copy, a region at a time.

Where one edit ends and the next begins is a guess. So the smallest regions are tried first, and
what fails is tried again in wider ones, before it counts as rejected.
"""

from collections.abc import Generator, Iterator, Sequence
from typing import cast

import onnx_ir as ir

from graphopt.files.walk import bodies
from graphopt.graph.change import is_draft
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import reads, upstream
from graphopt.graph.decline import Decline
from graphopt.plugins.diff.matching import Edit, Matching
from graphopt.plugins.diff.regions import Regions, graph_of, swept
from graphopt.rewrite.proposal import Rewrite
from graphopt.rewrite.rewriter import Rewriter

# How many nodes upstream of a region may be what makes it right, as a Relu does for a second one.
_CONTEXT_DEPTH = 3
# A layer with more weights than this costs much to run, and says nothing about its output.
_CONTEXT_BYTES = 4096
_JOINED_SIZES = (2, 3)
_TOO_LARGE = "edit[|s] would add large constants; a higher `--fold-limit` lets [it|them] in"

Answer = Rewrite | Decline


class Proposals:
    def __init__(self, rw: Rewriter, copy: ir.Model) -> None:
        self._rw, self._copy = rw, copy
        self._constants: dict[ir.Value, ir.Value] = {}

    def __iter__(self) -> Iterator[Answer]:
        matching = self._match(fine=True)
        for graph, unused in swept(matching).items():
            self._rw.graph = graph
            yield Rewrite(remove=unused)
        smallest = Regions(matching, share_old_nodes=False).edits
        if (yield from self._each(smallest, context=0, tentative=True)):
            return
        if (yield from self._each(self._wider().edits, context=_CONTEXT_DEPTH, tentative=True)):
            return
        yield from self._together()
        yield from self._each(self._wider().edits, context=_CONTEXT_DEPTH, tentative=False)

    def _match(self, *, fine: bool) -> Matching:
        return Matching(self._rw.model, self._copy, fine=fine)

    def _wider(self) -> Regions:
        return Regions(self._match(fine=False), share_old_nodes=True)

    def _each(
        self, edits: Sequence[Edit], *, context: int, tentative: bool
    ) -> Generator[Answer, None, bool]:
        """Propose the last first, so that what each reads is still there. True if all landed."""
        landed = True
        for edit in reversed(edits):
            landed &= yield from self._propose(edit, context, tentative)
        return landed

    def _together(self) -> Iterator[Answer]:
        """Try edits that may make up for each other, such as a scale moved between layers."""
        regions = self._wider()
        edits = regions.edits
        spans = [
            (start, start + size)
            for size in _JOINED_SIZES
            for start in reversed(range(len(edits) - size + 1))
        ]
        if len(edits) > max(_JOINED_SIZES):
            spans.append((0, len(edits)))
        joined = [(range(*span), regions.joined(edits[slice(*span)])) for span in spans]
        landed: set[int] = set()
        for members, edit in joined:
            is_open = edit is not None and landed.isdisjoint(members)
            if edit and is_open and (yield from self._propose(edit, _CONTEXT_DEPTH, True)):
                landed.update(members)

    def _propose(self, edit: Edit, context: int, tentative: bool) -> Generator[Answer, None, bool]:
        sources = [old for old in edit.leaves.values() if old is not None]
        if any(value.graph is None for value in [*edit.replace, *sources]):
            return False  # an edit that landed took it away
        rw = self._rw
        rw.graph = graph_of(edit)
        if self._growth(edit) > rw.allowed_growth:
            if not tentative:
                yield Decline(_TOO_LARGE, hint=True, at=next(iter(edit.replace)).producer())
            return False
        view = ir.GraphView(list(edit.leaves), list(edit.replace.values()), nodes=edit.nodes)
        inputs = [old or self._new_constant(new) for new, old in edit.leaves.items()]
        drafts = rw.inline(cast(ir.Graph, view), inputs)
        rewrite = Rewrite(
            dict(zip(edit.replace, drafts, strict=True)),
            shared=self._context(sources, context),
            tentative=tentative,
        )
        yield rewrite
        return rewrite.committed

    def _growth(self, edit: Edit) -> int:
        """The bytes of the constants that come with `edit`, less those that only it reads now."""
        sources = set(edit.leaves.values())
        nodes, leaves = upstream(edit.replace, lambda v: v not in sources and not _bytes(v))
        going = set(nodes)
        freed = [v for v in leaves if v not in sources and going.issuperset(v.consumers())]
        new = [value for value, old in edit.leaves.items() if old is None]
        unplaced = [v for v in new if v not in self._constants or is_draft(self._constants[v])]
        return sum(map(_bytes, unplaced)) - sum(map(_bytes, freed))

    def _new_constant(self, value: ir.Value) -> ir.Value:
        """One draft for all regions that read it. A new input becomes an undefined value."""
        if value not in self._constants:
            tensor = constant_tensor(value)
            if tensor is not None and not tensor.dtype.is_string():
                # A tensor that points into the copy's message would keep all of it in memory.
                tensor = ir.Tensor(tensor.numpy(), tensor.dtype)
            self._constants[value] = ir.Value(const_value=tensor)
        return self._constants[value]

    def _context(self, values: Sequence[ir.Value | None], depth: int) -> list[ir.Node]:
        found: dict[ir.Node, None] = {}
        for _ in range(depth):
            nodes = [
                node
                for value in values
                if value is not None and (node := value.producer()) and node not in found
                if node.graph is self._rw.graph and not bodies(node)
                if self._rw.is_deterministic(node)
                if sum(map(_bytes, reads(node))) <= _CONTEXT_BYTES
            ]
            found.update(dict.fromkeys(nodes))
            values = [value for node in nodes for value in node.inputs]
        return list(found)


def _bytes(value: ir.Value) -> int:
    tensor = constant_tensor(value)
    return 0 if tensor is None else tensor.nbytes
