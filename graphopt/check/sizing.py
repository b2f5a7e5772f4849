"""Sizes to try for a model's dynamic inputs."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphopt.files.ports import is_fixed
from graphopt.ort.arrays import Shape

Sizes = Mapping[str, int]

ONES = ((1,), (32,))
SMALL = ((5, 7, 9, 11, 6, 10), (8, 16, 24), (32, 64, 96), (64, 128, 192))
MEDIUM = ((13, 10, 17, 12, 19), (24, 16, 40), (96, 64, 128), (192, 128, 256))
LARGE = ((150, 131, 141), (160, 224, 192), (256, 384, 320), (72, 67, 70))
_USUAL = (8, 32, 64, 128, 224, 256, 512, 16, 1, 2, 3, 4, 80, 384, 640, 1024, 3000, 16000)
_RANDOM_TRIES = 150
_UNKNOWN_RANK = (0, 1)


class Sizing:
    """The dynamic sizes of some inputs. An unnamed size is a symbol of its own.

    The symbols on first axes *lead*: they are usually batches, which can take any size.
    """

    def __init__(self, inputs: Sequence[ir.Value]) -> None:
        self._axes: dict[ir.Value, list[int | str]] = {
            value: [_symbol(value, axis, dim) for axis, dim in enumerate(value.shape)]
            if value.shape is not None
            else [f"{value.name}[{axis}]" for axis in _UNKNOWN_RANK]
            for value in inputs
        }
        axes = self._axes.values()
        self.symbols = list(dict.fromkeys(d for dims in axes for d in dims if isinstance(d, str)))
        self._leading = {dims[0] for dims in axes if dims and isinstance(dims[0], str)}

    def read(self, feeds: Mapping[str, object]) -> dict[str, int]:
        """The sizes of a sample, which also settles the rank of inputs that declare none."""
        sizes = dict.fromkeys(self.symbols, 1)
        for value, dims in self._axes.items():
            content = feeds.get(value.name or "")
            if isinstance(content, np.ndarray):
                if value.shape is None:
                    dims[:] = [f"{value.name}[0]", *content.shape[1:]][: content.ndim]
                pairs = zip(dims, content.shape, strict=False)
                sizes.update((dim, size) for dim, size in pairs if isinstance(dim, str))
        return sizes

    def shape(self, value: ir.Value, sizes: Sizes) -> Shape:
        return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in self._axes[value])

    def elements(self, sizes: Sizes) -> int:
        return sum(math.prod(self.shape(value, sizes)) for value in self._axes)

    def guesses(self, constants: Sequence[int], rng: np.random.Generator) -> Iterator[Sizes]:
        """Sizes for a model about which nothing is known, the likeliest first."""
        others = [symbol for symbol in self.symbols if symbol not in self._leading]
        for ladder in MEDIUM:
            yield from self._with_sums(self._assign(2 if others else 1, others, ladder), others)
        for size in _USUAL:
            yield self._assign(1, others, (size,))
        for size, symbol in itertools.product((*_USUAL, *constants), others[:4]):
            yield {**dict.fromkeys(self.symbols, 1), symbol: size}
        for size in _USUAL:
            yield dict.fromkeys(self.symbols, size)
        for size, symbol in itertools.product((*_USUAL, *constants), self.symbols[:4]):
            yield {**dict.fromkeys(self.symbols, 1), symbol: size}
        for _ in range(_RANDOM_TRIES):
            yield {symbol: int(rng.choice([*_USUAL[:12], *constants])) for symbol in self.symbols}

    def thirds(self, base: Sizes) -> list[list[int]]:
        """Ladders of about a third of `base`, which a deep network does not pool down to 1."""
        sizes = [base[symbol] // 3 for symbol in self.symbols if symbol not in self._leading]
        odd = [(max(size, 4) | 1) + 2 * turn for turn, size in enumerate(sizes)]
        return [odd, [max(size // 32, 1) * 32 for size in sizes]]

    def around(self, base: Sizes, lead: int, ladders: Sequence[Sequence[int]]) -> Iterator[Sizes]:
        """Sizes with the leading symbols at `lead`, and the others from a ladder if they can be."""
        free = [symbol for symbol in self.symbols if symbol not in self._leading]
        batches = {base[symbol] for symbol in self._leading}
        untied = [symbol for symbol in free if base[symbol] not in batches]
        for ladder in ladders:
            yield self._keeping_sums(self._assign(lead, free, ladder), base, free)
            yield self._assign(lead, untied, ladder)
            rungs = dict(zip(dict.fromkeys(base[s] for s in free), itertools.cycle(ladder)))
            yield self._assign(lead, free, [rungs[base[symbol]] for symbol in free])
        yield self._assign(lead, free, [base[symbol] for symbol in free])
        yield self._assign(lead, untied, [base[symbol] for symbol in untied])
        for ladder in ladders:
            yield {**base, **dict(zip(free, itertools.cycle(ladder)))}

    def _assign(self, lead: int, symbols: Sequence[str], ladder: Sequence[int]) -> dict[str, int]:
        return dict.fromkeys(self.symbols, lead) | dict(zip(symbols, itertools.cycle(ladder)))

    def _with_sums(self, sizes: Sizes, symbols: Sequence[str]) -> Iterator[Sizes]:
        """`sizes`, then with one size the sum of two others, as a cached decoder's mask is."""
        yield sizes
        for total in symbols[:4]:
            for a, b in itertools.combinations([s for s in symbols[:4] if s != total], 2):
                yield {**sizes, total: sizes[a] + sizes[b]}

    def _keeping_sums(self, sizes: dict[str, int], base: Sizes, symbols: Sequence[str]) -> Sizes:
        for total, a, b in itertools.permutations(symbols[:5], 3):
            if base[total] == base[a] + base[b]:
                return sizes | {total: sizes[a] + sizes[b]}
        return sizes


def _symbol(value: ir.Value, axis: int, dim: int | ir.SymbolicDim) -> int | str:
    if isinstance(dim, int):
        return dim if is_fixed(dim) else f"{value.name}[{axis}]"
    return dim.value if dim.value and dim.value != "?" else f"{value.name}[{axis}]"
