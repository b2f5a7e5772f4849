"""Finding out whether the axes that share a name must really be equally long.

ONNX Runtime does not hold a model to its names, so the original is asked: it runs with some of
those axes longer than the others. A length of 1 that only broadcasts counts if a sample has it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from graphopt.check.inputs.sizing import Sizing
from graphopt.graph.shapes import Size
from graphopt.graph.shapes.symbols import Aliases
from graphopt.ort.arrays import Shape

Holder = tuple[str, int]
Layout = Mapping[str, Shape]
Stretch = Callable[[Layout], Layout]

_MOST_ALONE, _MOST_ROUNDS = 4, 4


def find_aliases(
    sizing: Sizing, shown: Sequence[Layout], runs: Callable[[list[Stretch]], list[bool]]
) -> Aliases:
    """`shown` are layouts that work. `runs` says which changes to those work too."""
    places: dict[tuple[str, tuple[int, ...]], list[Holder]] = defaultdict(list)
    for name, dims in sizing.axes.items():
        for axis, dim in enumerate(dims):
            if isinstance(dim, Size) and dim.name and all(name in layout for layout in shown):
                lengths = tuple(layout[name][axis] for layout in shown)
                places[dim.name, lengths].append((name, axis))
    groups = [(symbol, holders) for (symbol, _), holders in places.items()]
    settled: list[tuple[str, list[Holder]]] = []
    for _ in range(_MOST_ROUNDS):
        trials = [(at, part) for at, (_, holders) in enumerate(groups) for part in _parts(holders)]
        answers = runs([partial(_stretched, groups[at][1], part) for at, part in trials])
        cuts = {
            at: part for (at, part), ran in reversed([*zip(trials, answers, strict=True)]) if ran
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


def _parts(holders: list[Holder]) -> Iterator[list[Holder]]:
    """Likely ways to part the holders: inputs that belong together are near, or take turns."""
    count = len(holders)
    parts = [holders[: count // 2], holders[::2], holders[:1], holders[-1:]]
    parts += [[holder] for holder in holders if count <= _MOST_ALONE]
    seen: list[list[Holder]] = [[], holders]
    for part in parts:
        if part not in seen:
            seen += [part, [holder for holder in holders if holder not in part]]
            yield part


def _stretched(holders: Sequence[Holder], part: Sequence[Holder], base: Layout) -> Layout:
    shapes = {name: list(shape) for name, shape in base.items()}
    for name, axis in holders:
        shapes[name][axis] = max(base[name][axis], 2) * (2 if (name, axis) in part else 1)
    return {name: tuple(shape) for name, shape in shapes.items()}
