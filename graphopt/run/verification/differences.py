"""Checking two models where they differ, region by region.

Values that seem to correspond are taken in running order. Those that are computed alike need no
check. For any other pair, the nodes back to values that are known to be equal are checked as a
rewrite is, on inputs of their own, and the pair is then known to be equal too. A pair that fails
may only be a wrong guess, or its difference may cancel later, so it becomes part of a later region.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from graphopt.base.errors import InputError
from graphopt.check.compare.reference import Reference
from graphopt.files.load import copy_of
from graphopt.files.walk import bodies
from graphopt.graph.dataflow import Structure, upstream
from graphopt.graph.editor import Editor
from graphopt.graph.operators import COMPARISONS, FLOATS
from graphopt.graph.shapes import Shapes
from graphopt.opset.conversion import at_opset
from graphopt.plugins.diff.matching import Matching
from graphopt.plugins.diff.numbering import is_computed
from graphopt.run.verification.equal_values import EqualValues
from graphopt.run.verification.regions import Doubt, Region, RegionChecks

_RETRIES = 3
_CHOOSING = ("If", "Loop", "NonMaxSuppression")
_JUMPING = (*COMPARISONS, *"ArgMax ArgMin Ceil Floor NonZero Round Sign TopK".split())


class Differences:
    """The regions in which `new` cannot be shown to equal the model of `reference`.

    has_decisions: whether a region held a threshold or the like, which its probes may have missed.
    """

    def __init__(self, reference: Reference, new: ir.Model) -> None:
        old, new = _comparable(reference.model, new)
        self._editor = Editor(old, aliases=reference.side.shapes.aliases)
        self._new_shapes, self._structure = Shapes(new), Structure()
        self._matching, self._equal = Matching(old, new, fine=True), EqualValues(old, new)
        self._checks = RegionChecks(self._editor, reference)
        self._guessed: set[ir.Value | None] = set()
        self.has_decisions = False
        # For each value that failed, the size of its region and the first cause.
        self._failed: dict[ir.Value, tuple[int, Doubt]] = {}

    def __iter__(self) -> Iterator[Doubt]:
        return self._doubts(self._editor.model.graph)

    def _doubts(self, graph: ir.Graph) -> Iterator[Doubt]:
        for node in graph:
            for body, other in self._paired_bodies(node):
                self._equal.merge_inputs(body, other)
                yield from (doubt for doubt in self._doubts(body) if not doubt.is_wrong_guess)
            for old in filter(is_computed, node.outputs):
                new = self._matching.paired.get(old)
                doubt = None if new is None else self._check(old, new)
                if doubt and old.is_graph_output():
                    yield doubt

    def _paired_bodies(self, node: ir.Node) -> Iterator[tuple[ir.Graph, ir.Graph]]:
        """Bodies correspond only if their nodes have equal operands."""
        results = map(self._matching.paired.get, node.outputs) if bodies(node) else ()
        for other in filter(None, dict.fromkeys(each.producer() for each in results if each)):
            if self._equal.are_equal(*([*filter(None, each.inputs)] for each in (node, other))):
                pairs = ((self._matching.graphs.get(body), body) for body in bodies(other))
                yield from ((old, new) for old, new in pairs if old in bodies(node))

    def _check(self, old: ir.Value, new: ir.Value) -> Doubt | None:
        is_last = old.is_graph_output()
        if self._equal.are_equal([old], [new]) or not (is_last or self._may_be_drawn(old, new)):
            return None
        region = self._region(old, new)
        if self._check_inside(region):
            region = self._region(old, new)
        inner = (value for node in region.old_nodes for value in node.outputs)
        failed, size = [self._failed[v] for v in inner if v in self._failed], len(region.old_nodes)
        # Regions soon have to double, so that a difference that persists costs few checks.
        if not is_last and len(failed) >= _RETRIES and size < 2 * max(n for n, _ in failed):
            return None
        causes = dict.fromkeys(d for _, d in failed if d.counterexample and not d.is_wrong_guess)
        doubt = self._checks.check(region, list(causes))
        self.has_decisions |= any(map(self._decides, region.old_nodes))
        if doubt is None or (is_last and not doubt.is_wrong_guess):
            self._equal.merge(old, new)
        else:
            self._failed[old] = size, doubt
        return doubt

    def _check_inside(self, region: Region) -> bool:
        """Pair the operands of a node that decides, so that it gets inputs of its own.

        Returns whether there were any. The same operator at the same place is a likely guess.
        """
        sides = region.old_nodes, region.new_nodes
        deciding = (v for node in region.old_nodes if self._decides(node) for v in node.inputs)
        wanted = set(deciding).difference(self._matching.paired, self._guessed)
        a, b = ([node.op_type for node in each] for each in sides)
        aligned = SequenceMatcher(None, a, b)
        pairs = [
            (old, new)
            for at, other, count in (aligned.get_matching_blocks() if wanted else ())
            for before, after in zip(sides[0][at : at + count], sides[1][other:], strict=False)
            for old, new in zip(before.outputs, after.outputs, strict=False)
            if old in wanted
        ]
        self._guessed.update(wanted)
        for pair in pairs:
            self._check(*pair)
        return bool(pairs)

    def _decides(self, node: ir.Node) -> bool:
        """Whether its result jumps at some values of data, which random ones may well miss."""
        if node.outputs[0] in self._structure:
            return False
        dtypes = (self._editor.shapes.dtype(value) for value in node.inputs[:1] if value)
        is_of_floats = any(dtype in FLOATS for dtype in dtypes)
        return node.op_type in _CHOOSING or (is_of_floats and node.op_type in _JUMPING)

    def _may_be_drawn(self, old: ir.Value, new: ir.Value) -> bool:
        """Whether one input of later regions could stand for both. A size is always computed."""
        sides = (self._editor.shapes, old), (self._new_shapes, new)
        dtypes = {shapes.dtype(value) for shapes, value in sides} - {None}
        known = [shape for shapes, value in sides if (shape := shapes.shape(value)) is not None]
        lengths = ({n for n in dims if isinstance(n, int)} for dims in zip(*known, strict=False))
        ranks = set(map(len, known))
        is_alike = len(dtypes) < 2 and all(len(each) < 2 for each in (ranks, *lengths))
        return is_alike and old not in self._structure

    def _region(self, old: ir.Value, new: ir.Value) -> Region:
        equal, scopes = self._equal, list(self._editor.order.scopes(old.graph))
        old_nodes, old_leaves = self._old_nodes(old)
        inner = (value for node in old_nodes for value in node.outputs if value is not old)
        nearby = {equal.reference(value): value for value in (*inner, *old_leaves)}

        def counterpart(value: ir.Value) -> ir.Value | None:
            visible = (each for each in equal.in_old(value) if each.graph in scopes)
            return nearby.get(equal.reference(value)) or next(visible, None)

        new_nodes, leaves = upstream([new], lambda v: is_computed(v) and not counterpart(v))
        return Region(old, old_nodes, new, new_nodes, {leaf: counterpart(leaf) for leaf in leaves})

    def _old_nodes(self, root: ir.Value) -> tuple[list[ir.Node], list[ir.Value]]:
        """Back to values that the new model has too. Two equal ones would be drawn apart."""
        equal, entered = self._equal, {root}

        def enter(value: ir.Value) -> bool:
            return is_computed(value) and (value in entered or not equal.is_in_new(value))

        while True:
            nodes, leaves = upstream([root], enter)
            counts = Counter(map(equal.reference, leaves))
            repeated = {v for v in leaves if counts[equal.reference(v)] > 1 and is_computed(v)}
            if not repeated:
                return nodes, leaves
            entered |= repeated


def _comparable(old: ir.Model, new: ir.Model) -> tuple[ir.Model, ir.Model]:
    """Copies at one opset, with no local functions."""
    opset = max(model.opset_imports.get("", 0) for model in (old, new))
    copies = []
    for model in map(copy_of, (old, new)):
        if model.functions:
            for function in model.functions.values():
                function.opset_imports.update(model.opset_imports)
            InlinePass()(model)
        with suppress(InputError):  # Then only its nodes that the other has too will pass.
            model = at_opset(model, opset) if model.opset_imports.get("", opset) < opset else model
        copies.append(model)
    copies[0].opset_imports.update({**copies[1].opset_imports, **copies[0].opset_imports})
    return copies[0], copies[1]
