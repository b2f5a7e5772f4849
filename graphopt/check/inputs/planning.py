"""Choosing probes: at which sizes, and with which values, two sides are most likely to part."""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.check.claim import Side
from graphopt.check.inputs.boundaries import tests_for_nonfinite
from graphopt.check.inputs.domains import Domain
from graphopt.check.inputs.generation import MOST_TIES
from graphopt.check.inputs.probes import EXTREME, KINDS, Fallbacks, Probe
from graphopt.check.inputs.size_boundaries import joins_fit, padded_symbols, size_marks
from graphopt.check.inputs.sizing import EVEN, MEDIUM, ODD, Sizes, Sizing, Work
from graphopt.graph.axes import Way, crossing_of
from graphopt.graph.constants import constant_tensor
from graphopt.graph.operators import ELEMENTWISE, PRODUCTS
from graphopt.graph.reader import Reader
from graphopt.graph.shapes.size import evaluate
from graphopt.ort.arrays import INLINE_BYTES, Feeds, Shape, shapes_of

_SYMBOLS_ALONE, _MARKS_MET, _RUNS_FOR_AN_EXTREME = 4, 3, 50
_FEW_ELEMENTS, _SMALL_ELEMENTS, _OVERRIDDEN_ELEMENTS = 1 << 8, 1 << 13, 1 << 12
# The least size that is cut down, and what such sizes become.
_MINIATURE_SIZES = ((13, (9, 7, 11, 5)), (7, (4, 5, 3, 6)))
_STRIDE_OF_A_NETWORK = 32
_SEARCH_EFFORT, _SEARCH_RUNS = 5e9, (8, 2000)
# The work and the largest tensor of one probe, for a region and for a whole model.
_LIMITS = {False: (1e9, 1 << 24), True: (6e10, 1 << 27)}


class Traits:
    """All that the choice of values needs to know of the sides. It holds when their model changes.

    is_local: whether the nodes do the same at every place, so that a few places say all.
    ports: the inputs that are the model's own. defaults: the shapes of those that have a value.
    """

    def __init__(self, sides: Sequence[Side]) -> None:
        old = sides[0]
        self.work = Work(old.nodes, old.inputs.values(), old.shapes)
        self.is_local = all(_is_local(side, node) for side in sides for node in side.nodes)
        self.tests_for_nonfinite = tests_for_nonfinite(sides)
        operands = (value for node in old.nodes for value in node.inputs if value)
        tensors = (tensor for value in operands if (tensor := constant_tensor(value)) is not None)
        weights = (t for t in tensors if t.dtype.is_floating_point() or t.nbytes > INLINE_BYTES)
        self.weight_sizes = {size for tensor in weights for size in tensor.shape.numpy()}
        self.ports = {name for name, value in old.inputs.items() if value in old.model.graph.inputs}
        self.defaults = {
            name: tuple(tensor.shape.numpy())
            for name, value in old.inputs.items()
            if (tensor := value.const_value) is not None and tensor.size <= _OVERRIDDEN_ELEMENTS
            if old.path is not None and name in sides[-1].inputs
        }


class Planner:
    """Plans probes for `sides`. What is beyond its `effort` goes into `left_out`."""

    def __init__(
        self,
        sides: Sequence[Side],
        sizing: Sizing,
        domains: Mapping[str, Domain],
        seed: int,
        effort: float = math.inf,
    ) -> None:
        self.left_out: dict[str, None] = {}
        self._sides, self._sizing, self._domains = sides, sizing, domains
        self._seed, self._effort = seed, effort
        self._is_whole = sides[0].path is not None

    @cached_property
    def traits(self) -> Traits:
        return Traits(self._sides)

    def within(self, effort: float) -> "Planner":
        other = Planner(self._sides, self._sizing, self._domains, self._seed, effort)
        other.traits = self.traits
        return other

    def probe(self, kind: str, shapes: Mapping[str, Shape], turn: int = 0, **more: Any) -> Probe:
        number = zlib.crc32(repr((kind, turn, list(shapes.values()))).encode())
        return Probe(kind, shapes, seed=(self._seed, number), turn=turn, **more)

    def around(self, fixed: Feeds, base: Probe) -> Fallbacks:
        """Probes that hold the inputs in `fixed`, and draw the others at sizes that suit them."""
        own = shapes_of(fixed)
        fitted = self._sizing.shapes(self._sizing.read(own, self._sizing.read(base.shapes)))
        kept = self._pinned(base) | dict(fixed)
        layouts = ({**shapes, **own} for shapes in (fitted, base.shapes) if shapes is not None)
        return [self.probe("ties", shapes, fixed=kept) for shapes in layouts]

    def scattered(self, working: Sequence[Probe]) -> list[Fallbacks]:
        """As many probes at all scales as a search for one rare input may cost."""
        case = min([p for p in working if not p.is_empty] or working, key=_how_little_it_tells)
        work = self.traits.work.at(self._sizing.read(case.shapes))
        count = int(np.clip(_SEARCH_EFFORT // max(work, 1), *_SEARCH_RUNS))
        pinned = self._pinned(case)
        probes = (
            self.probe("scaled", case.shapes, turn, fixed=pinned, cautious=False)
            for turn in range(count)
        )
        return [self._or_cautiously([probe]) for probe in probes]

    def fallbacks(self, choices: Iterable[Sizes], kind: str, **more: Any) -> list[Probe]:
        """A probe for each of the distinct `choices` that can occur."""
        probes = []
        for sizes in _distinct(choices):
            if (shapes := self._sizing.shapes(sizes)) is not None:
                known = {
                    name: np.vectorize(evaluate, [self._domains[name].dtype], excluded=[1])(
                        items, sizes
                    )
                    for name, items in self._sizing.contents.items()
                }
                probes.append(self.probe(kind, shapes, **{"fixed": known, **more}))
        return probes

    def sizes(self, real: Sequence[Probe]) -> list[Fallbacks]:
        """Odd, even and 1; each symbol alone at 1, on and past every mark, and at last at 0."""
        sizing = self._sizing
        known = [sizing.read(probe.shapes) for probe in real if not probe.is_empty]
        is_limited = self._is_whole and self._effort < math.inf
        if is_limited and not min(map(self._cost, known), default=0) <= self._effort:
            self.left_out["other sizes"] = None
            return []
        tried = {repr(probe.shapes) for probe in real}
        plan = []
        for label, choices in self._size_choices(min(known, key=self._bulk, default=None)):
            choices = [sizes for sizes in _distinct(choices) if sizing.shapes(sizes) is not None]
            within = [sizes for sizes in choices if self._cost(sizes) <= self._effort]
            if choices[:1] != within[:1]:
                self.left_out[label] = None
            fallbacks = self.fallbacks(within, "signed", cautious=self._is_whole)
            if fallbacks and repr(fallbacks[0].shapes) not in tried:
                tried.add(repr(fallbacks[0].shapes))
                self._effort -= self._cost(within[0])
                plan.append(self._or_cautiously(fallbacks))
        return plan

    def values(self, working: Sequence[Probe]) -> list[Fallbacks]:
        """Every kind of value, at the `working` size that tells most for its cost."""
        usable = [probe for probe in working if not probe.is_empty] or working
        is_read = any(not domain.shape_only for domain in self._domains.values())
        if not (usable and is_read):
            return []
        case = min(usable, key=_how_little_it_tells)
        cost = (
            0
            if self.traits.is_local and not self._is_whole
            else self.traits.work.at(self._sizing.read(case.shapes))
        )
        plan = []
        for turn, kind in enumerate(self._kinds(is_small=case.elements < _FEW_ELEMENTS)):
            # A deep network amplifies rounding on these, which takes further runs to measure.
            charge = cost * (_RUNS_FOR_AN_EXTREME if self._is_whole and kind in EXTREME else 1)
            if charge > self._effort:
                self.left_out["other kinds of value"] = None
                continue
            self._effort -= charge
            plan.append(self._or_cautiously(list(self._variants(case, kind, turn))))
        return plan

    def _kinds(self, *, is_small: bool) -> list[str]:
        """Few elements cannot hold all that a kind stands for, so some kinds come again."""
        domains = self._domains.values()
        kinds = [*KINDS, *["nonfinite"] * self.traits.tests_for_nonfinite]
        kinds += ["huge"] * any(each.dtype == np.float16 for each in domains)
        kinds += ["absent"] * 4 * any(each.is_optional for each in domains)
        kinds += ["lengths"] * 6 * any(isinstance(each.container, int) for each in domains)
        marks = max(len(each.boundaries) for each in domains)
        if any(each.keys or each.disputed or each.rows is not None for each in domains):
            return kinds + ["ties"] * MOST_TIES
        again = ["signed", "large", "holes", *["ties"] * min(2 * marks + 1, MOST_TIES)]
        return kinds + again * is_small

    def miniatures(self, probe: Probe, kept: Iterable[int] = ()) -> list[Probe]:
        """A region's `probe` with its long axes cut down, but for those that a weight has too."""
        if self._is_whole or probe.elements <= _SMALL_ELEMENTS or self._pinned(probe):
            return []
        fixed = self.traits.weight_sizes.union(kept)
        found = [probe]
        for least, sizes in _MINIATURE_SIZES:
            long = (n for shape in probe.shapes.values() for n in shape if n >= least)
            shrunk = dict(
                zip(dict.fromkeys(n for n in long if n not in fixed), sizes, strict=False)
            )
            if shrunk and found[0].elements > _SMALL_ELEMENTS:
                shapes = {k: tuple(shrunk.get(n, n) for n in s) for k, s in probe.shapes.items()}
                found.insert(0, replace(probe, shapes=shapes, is_miniature=True))
        return found[:-1]

    def _size_choices(self, real: Sizes | None) -> Iterator[tuple[str, list[Sizes]]]:
        sizing = self._sizing
        starts = [sizing.schedule((2, 1, 3)), *filter(None, [real])]

        def changed(symbol: str, *sizes: int, starts: Sequence[Sizes] = starts) -> list[Sizes]:
            choices: list[Sizes] = []
            for size, start in itertools.product(sizes, starts):
                choices.append({**start, symbol: size})
                if self._is_whole and real:
                    whole = size + -size % _STRIDE_OF_A_NETWORK
                    choices += [sizing.keeping_sums(choices[-1], real), {**start, symbol: whole}]
                    choices.append({**start, **dict.fromkeys([symbol, *sizing.free], size)})
            return choices

        schedules = [ODD, EVEN, (1,), *([MEDIUM[0], (4,)] if self._is_whole else [])]
        for lengths in schedules + ([] if real else [(16, 24, 32), (8,), (64,)]):
            sizes = sizing.schedule(lengths)
            yield "other sizes", [sizes, sizing.keeping_sums(sizes, real or sizes)]
        alone, odd = sizing.symbols[:_SYMBOLS_ALONE], [sizing.schedule(ODD), *starts[1:]]
        marks = size_marks(self._sides, sizing.symbols) if alone else {}
        for symbol in alone:
            yield "other sizes", changed(symbol, max(sizing.least(symbol), 1), starts=odd)
        for symbol, found in sorted(marks.items()):
            largest = sorted(found, reverse=True)
            # Well past it, but with an eye on masks, which grow with the square of a length.
            beyond = [mark + min(mark, 256) + 5 for mark in largest]
            yield f"sizes past {largest[0]}", changed(symbol, *beyond[:_MARKS_MET], *beyond[-1:])
            for mark in largest[:_MARKS_MET]:
                yield f"a size of {mark}", changed(symbol, mark)
        padded = padded_symbols(self._sides) if alone else set()
        for symbol in alone:
            if symbol not in padded:
                choices = ({**start, symbol: 0} for start in odd)
                yield "empty inputs", [each for each in choices if joins_fit(self._sides[0], each)]

    def _variants(self, case: Probe, kind: str, turn: int) -> Iterator[Probe]:
        """The boldest first. Sizes that follow from other values keep their real ones."""
        pinned, defaults = self._pinned(case), self.traits.defaults
        probe = self.probe(kind, case.shapes, turn, fixed=pinned, cautious=False)
        tied = {
            name: content
            for name, content in pinned.items()
            if name not in self._domains or name not in self.traits.ports
        }
        if len(tied) < len(pinned) or (defaults and turn % 2):
            yield replace(probe, fixed=tied, shapes={**defaults, **probe.shapes})
        yield from [*self.miniatures(probe), probe]

    def _pinned(self, probe: Probe) -> dict[str, Any]:
        return {
            name: content
            for name, content in probe.fixed.items()
            if name not in self._domains
            or self._domains[name].is_size
            or name in self._sizing.contents
        }

    def _or_cautiously(self, fallbacks: Sequence[Probe]) -> Fallbacks:
        has_integers = any(domain.dtype.kind in "iub" for domain in self._domains.values())
        return [
            *fallbacks,
            *(replace(p, cautious=True) for p in fallbacks if has_integers and not p.cautious),
        ]

    def _cost(self, sizes: Sizes) -> float:
        most_work, most_elements = _LIMITS[self._is_whole]
        work = self.traits.work.at(sizes, most_elements)
        return work if work <= most_work else math.nan  # which no effort reaches

    def _bulk(self, sizes: Sizes) -> tuple[int, int]:
        return sum(size == 1 for size in sizes.values()), math.prod(sizes.values())


def _is_local(side: Side, node: ir.Node) -> bool:
    """Whether `node` works place by place, but for axes of length 1 and those of its weights."""
    if node.op_type in PRODUCTS or node.op_type in ELEMENTWISE:
        return True
    crossing = crossing_of(Reader(side.model, side.shapes), node)
    if crossing is None or crossing.is_sized or not crossing.inputs:
        return False
    (x, axes), *others = crossing.operands(node)
    lengths = zip(axes, side.shapes.shape(x) or (), strict=False)
    mixed = {axis for axis, length in lengths if axis.way is not Way.PLACEWISE and length != 1}
    weighted = {axis for value, own in others if constant_tensor(value) for axis in own}
    across = {axis for axis in mixed if axis.way is Way.ACROSS}
    return across <= weighted if across else not mixed


def _distinct(choices: Iterable[Sizes]) -> Iterable[Sizes]:
    return {tuple(sizes.items()): sizes for sizes in choices}.values()


def _how_little_it_tells(probe: Probe) -> tuple[int, bool, int]:
    """Axes of length 1 hide faults. Then the largest small one is best, or the smallest."""
    is_large = probe.elements > _SMALL_ELEMENTS
    return probe.flat_axes, is_large, probe.elements if is_large else -probe.elements
