"""The sizes that a claim's inputs may take, and the work that a run at those sizes is."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.files.walk import bodies
from graphopt.graph.constants import constant_tensor
from graphopt.graph.rounding import terms_in_sum
from graphopt.graph.shapes import Dim, Shapes, Size
from graphopt.graph.shapes.size import evaluate
from graphopt.ort.arrays import Shape

Sizes = Mapping[str, int]

ODD, EVEN = (3, 5, 7, 9, 11), (2, 4, 6, 8, 10)
ONES = ((1,), (32,))
SMALL = ((5, 7, 9, 11, 6, 10), (8, 16, 24), (32, 64, 96), (64, 128, 192))
MEDIUM = ((13, 10, 17, 12, 19), (24, 16, 40), (96, 64, 128), (192, 128, 256))
LARGE = ((150, 131, 141), (160, 224, 192), (256, 384, 320), (72, 67, 70))
_USUAL = (8, 32, 64, 128, 224, 256, 512, 16, 1, 2, 3, 4, 80, 384, 640, 1024, 3000, 16000)
_RANDOM_TRIES = 150
_PRODUCTS_AT_ONCE, _WORK_OF_A_NODE, _UNKNOWN_SIZE = 16, 2000, 16


@dataclass(frozen=True)
class Sizing:
    """The `axes` of each input, in symbols.

    leading: the symbols that are batches, which can usually take any size.
    least: the size below which a symbol cannot be where these inputs are reached.
    contents: the elements of the inputs that follow from the sizes.
    is_complete: whether the rank of every input is known, and each size may be chosen.
    """

    axes: Mapping[str, tuple[Dim, ...]]
    leading: frozenset[str] = frozenset()
    least: Callable[[str], int] = lambda _: 0
    contents: Mapping[str, Array] = field(default_factory=dict)
    is_complete: bool = True

    @cached_property
    def symbols(self) -> list[str]:
        dims = [
            *itertools.chain(*self.axes.values()),
            *(d for a in self.contents.values() for d in a.flat),
        ]
        return list(
            dict.fromkeys(s for d in dims if isinstance(d, Size) for s in sorted(d.symbols))
        )

    @cached_property
    def free(self) -> list[str]:
        return [symbol for symbol in self.symbols if symbol not in self.leading]

    def read(self, shapes: Mapping[str, Shape], otherwise: Sizes | None = None) -> dict[str, int]:
        sizes = dict(otherwise or self.schedule((1,)))
        for name, dims in self.axes.items():
            pairs = zip(dims, shapes.get(name, ()), strict=False)
            sizes.update((d.name, size) for d, size in pairs if isinstance(d, Size) and d.name)
        return sizes

    def shapes(self, sizes: Sizes) -> dict[str, Shape] | None:
        """None where the sizes cannot occur, or empty a tensor although none of them is 0."""
        try:
            shapes = {n: tuple(evaluate(d, sizes) for d in dims) for n, dims in self.axes.items()}
        except ZeroDivisionError:
            return None
        lowest = 0 if 0 in sizes.values() else 1
        lengths = zip(
            itertools.chain(*self.axes.values()), itertools.chain(*shapes.values()), strict=True
        )
        fits = all(length >= lowest or isinstance(dim, int) for dim, length in lengths)
        return (
            shapes
            if fits and self.is_complete and all(sizes[s] >= self.least(s) for s in self.symbols)
            else None
        )

    def schedule(self, lengths: Sequence[int]) -> dict[str, int]:
        """Each symbol at its own length, which keeps its parity above the least size."""
        pairs = zip(self.symbols, itertools.cycle(lengths))
        return {symbol: size + self.least(symbol) // 2 * 2 for symbol, size in pairs}

    def guesses(self, constants: Sequence[int], rng: np.random.Generator) -> Iterator[Sizes]:
        """Sizes for a model about which nothing is known, the likeliest first."""
        ones, usual = dict.fromkeys(self.symbols, 1), (*_USUAL, *constants)
        for schedule in MEDIUM:
            yield (sizes := self._assign(2 if self.free else 1, self.free, schedule))
            # A cached decoder's mask is as long as two other sizes together.
            for total, a, b in itertools.permutations(self.free[:4], 3):
                yield sizes | {total: sizes[a] + sizes[b]}
        yield from (self._assign(1, self.free, (size,)) for size in _USUAL)
        yield from (ones | {s: size} for size, s in itertools.product(usual, self.free[:4]))
        yield from (dict.fromkeys(self.symbols, size) for size in _USUAL)
        yield from (ones | {s: size} for size, s in itertools.product(usual, self.symbols[:4]))
        for _ in range(_RANDOM_TRIES):
            yield {symbol: int(rng.choice([*_USUAL[:12], *constants])) for symbol in self.symbols}

    def thirds(self, base: Sizes) -> list[list[int]]:
        """Schedules of about a third of `base`, which a deep network does not pool down to 1."""
        sizes = [base[symbol] // 3 for symbol in self.free]
        odd = [(max(size, 4) | 1) + 2 * turn for turn, size in enumerate(sizes)]
        return [odd, [max(size // 32, 1) * 32 for size in sizes]]

    def around(self, base: Sizes, lead: int, schedules: Sequence[Sequence[int]]) -> Iterator[Sizes]:
        """Sizes with the leading symbols at `lead`, and the others from a schedule if possible."""
        free = self.free
        batches = {base[symbol] for symbol in self.symbols if symbol in self.leading}
        untied = [symbol for symbol in free if base[symbol] not in batches]
        for schedule in schedules:
            yield self.keeping_sums(self._assign(lead, free, schedule), base)
            yield self._assign(lead, untied, schedule)
            lengths = dict(zip(dict.fromkeys(base[s] for s in free), itertools.cycle(schedule)))
            yield self._assign(lead, free, [lengths[base[symbol]] for symbol in free])
        yield self._assign(lead, free, [base[symbol] for symbol in free])
        yield self._assign(lead, untied, [base[symbol] for symbol in untied])
        for schedule in schedules:
            yield {**base, **dict(zip(free, itertools.cycle(schedule)))}

    def keeping_sums(self, sizes: Sizes, base: Sizes) -> Sizes:
        """`sizes`, with one of them still the sum of two others if it is in `base`."""
        for total, a, b in itertools.permutations(self.free[:5], 3):
            if base[total] == base[a] + base[b] and base[a] and base[b]:
                return {**sizes, total: sizes[a] + sizes[b]}
        return sizes

    def _assign(self, lead: int, symbols: Sequence[str], schedule: Sequence[int]) -> dict[str, int]:
        return dict.fromkeys(self.symbols, lead) | dict(zip(symbols, itertools.cycle(schedule)))


def leading_symbols(model: ir.Model, shapes: Shapes) -> frozenset[str]:
    firsts = (dim for value in model.graph.inputs for dim in (shapes.shape(value) or ())[:1])
    return frozenset(dim.name for dim in firsts if isinstance(dim, Size) and dim.name)


class Work:
    """What a run of `nodes` costs, in about a nanosecond each. No clock decides what is checked."""

    def __init__(self, nodes: Iterable[ir.Node], inputs: Iterable[ir.Value], shapes: Shapes):
        self._fixed: Dim = 0
        self._tensors: Counter[tuple[tuple[Dim, ...], Dim]] = Counter(
            (shapes.shape(value) or (), 1) for value in inputs
        )
        self._add(nodes, shapes, 1)

    def _add(self, nodes: Iterable[ir.Node], shapes: Shapes, rounds: Dim) -> None:
        for node in nodes:
            weights = (constant_tensor(value) for value in node.inputs[1:2] if value)
            own = _WORK_OF_A_NODE + sum(w.size for w in weights if w is not None) // 4
            self._fixed += own * rounds
            shape = shapes.shape(node.outputs[0]) or ()
            self._tensors[(rounds, *shape), terms_in_sum(node, shapes)] += 1
            for body in bodies(node):
                self._add(body, shapes, rounds * _steps(node, shapes))

    def at(self, sizes: Sizes, most_elements: float = math.inf) -> float:
        """Infinite if a tensor would have more than `most_elements`."""
        known = defaultdict(lambda: _UNKNOWN_SIZE, sizes)
        length = cache(partial(evaluate, sizes=known))
        total = float(length(self._fixed))
        for (shape, terms), count in self._tensors.items():
            try:
                elements = abs(math.prod(map(length, shape)))
                total += count * elements * (1 + abs(length(terms)) / _PRODUCTS_AT_ONCE)
            except ZeroDivisionError:
                continue
            if elements > most_elements:
                return math.inf
        return total


def _steps(node: ir.Node, shapes: Shapes) -> Dim:
    """How often a Scan runs its body. Other bodies count once."""
    scanned = node.inputs[-1] if node.op_type == "Scan" else None
    shape = shapes.shape(scanned) if scanned else None
    return shape[node.attributes.get_ints("scan_input_axes", [0])[-1]] if shape else 1
