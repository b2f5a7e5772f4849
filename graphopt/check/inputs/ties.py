"""Finding out whether the axes that share a name must really be equally long.

ONNX Runtime does not hold a model to its names, so the original is asked: it runs with some of
those axes longer than the others, and with some of them at 1, which may broadcast.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

import onnx_ir as ir

from graphopt.check.inputs.sizing import Sizing
from graphopt.graph.dataflow import reads
from graphopt.graph.shapes import Size
from graphopt.graph.shapes.symbols import Aliases
from graphopt.ort.arrays import Shape

Holder = tuple[str, int]
Layout = Mapping[str, Shape]
Resizing = Callable[[Layout], Layout]

_MOST_ALONE, _MOST_CLUSTERS, _MOST_ROUNDS = 6, 4, 4


class Ties:
    """The axes of each name in the inputs of `graph`. `shown` are layouts on which it runs."""

    def __init__(self, graph: ir.Graph, sizing: Sizing, shown: Sequence[Layout]) -> None:
        self._graph = graph
        places: dict[tuple[str, tuple[int, ...]], list[Holder]] = defaultdict(list)
        for name, dims in sizing.axes.items():
            for axis, dim in enumerate(dims):
                if isinstance(dim, Size) and dim.name and all(name in layout for layout in shown):
                    lengths = tuple(layout[name][axis] for layout in shown)
                    places[dim.name, lengths].append((name, axis))
        self._groups = [(symbol, holders) for (symbol, _), holders in places.items()]

    def broadcasts(self) -> list[Resizing]:
        """Changes to a layout that leave some axes of a name at 1."""
        return [
            partial(_resized, holders, part, lambda _: 1)
            for _, holders in self._groups
            for part in self._parts(holders)
        ]

    def aliases(self, runs: Callable[[list[Resizing]], list[bool]]) -> Aliases:
        """A symbol for each axis that only shares a name. `runs` says which changes work."""
        groups = self._groups
        settled: list[tuple[str, list[Holder]]] = []
        for _ in range(_MOST_ROUNDS):
            trials = [
                (at, part)
                for at, (_, holders) in enumerate(groups)
                for part in self._parts(holders)
            ]
            answers = runs(
                [partial(_resized, groups[at][1], part, _doubled) for at, part in trials]
            )
            cuts = {
                at: part
                for (at, part), ran in reversed([*zip(trials, answers, strict=True)])
                if ran
            }
            settled += [group for at, group in enumerate(groups) if at not in cuts]
            groups = [
                (groups[at][0], half)
                for at, part in cuts.items()
                for half in (part, [holder for holder in groups[at][1] if holder not in part])
            ]
        # What still splits after so many rounds is taken to be unrelated.
        settled += [(symbol, [holder]) for symbol, holders in groups for holder in holders]
        firsts = dict(reversed(settled))
        return {
            holder: f"?{symbol}.{number}"
            for number, (symbol, holders) in enumerate(settled)
            if holders is not firsts[symbol]
            for holder in holders
        }

    def _parts(self, holders: list[Holder]) -> list[list[Holder]]:
        """Likely ways to part the holders, and the rest of each.

        Inputs that belong together feed the same nodes, or are near, or take turns.
        """
        count = len(holders)
        parts = [holders[: count // 2], holders[::2], holders[:1], holders[-1:]]
        parts += [[holder] for holder in holders[: _MOST_ALONE if count <= _MOST_ALONE else 3]]
        if count > 3:
            clusters = (tuple(h for h in holders if h[0] in names) for names in self._clusters)
            proper = (list(each) for each in dict.fromkeys(clusters) if 1 < len(each) < count - 1)
            parts += itertools.islice(proper, _MOST_CLUSTERS)
        parts += [[holder for holder in holders if holder not in part] for part in parts]
        return [list(part) for part in dict.fromkeys(map(tuple, parts)) if 0 < len(part) < count]

    @cached_property
    def _clusters(self) -> list[frozenset[str]]:
        """The sets of inputs that nodes depend on, those of most nodes first."""
        sources = {value: frozenset([value.name or ""]) for value in self._graph.inputs}
        counts: Counter[frozenset[str]] = Counter()
        for node in self._graph:
            names = frozenset[str]().union(*(sources.get(value, ()) for value in reads(node)))
            sources.update(dict.fromkeys(node.outputs, names))
            counts[names] += 1
        return [names for names, _ in counts.most_common()]


def _doubled(length: int) -> int:
    return 2 * length


def _resized(
    holders: Sequence[Holder], part: Sequence[Holder], change: Callable[[int], int], base: Layout
) -> Layout:
    shapes = {name: list(shape) for name, shape in base.items()}
    for name, axis in holders:
        length = max(base[name][axis], 2)
        shapes[name][axis] = change(length) if (name, axis) in part else length
    return {name: tuple(shape) for name, shape in shapes.items()}
