"""Where a whole model is tried, whatever it will be compared with."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from graphopt.check.claim import Side
from graphopt.check.inputs.domains import Domain
from graphopt.check.inputs.planning import Planner
from graphopt.check.inputs.probes import KINDS, Fallbacks, Probe
from graphopt.check.inputs.size_boundaries import size_marks
from graphopt.check.inputs.sizing import LARGE, ONES, SMALL, Sizes, Sizing
from graphopt.graph.shapes import Size
from graphopt.interface.caches import find_caches
from graphopt.ort.arrays import Feeds

_MAX_GUESSES, _MAX_BRANCH_GUESSES, _MAX_BRANCH_VALUES, _MAX_ELEMENTS = 400, 60, 8, 1 << 24
_PROMPT, _LATER_STEPS = 3, 2


class InputPlan:
    """`undrawn` has values for the inputs that cannot be made up."""

    def __init__(
        self, side: Side, sizing: Sizing, domains: Mapping[str, Domain], undrawn: Feeds, seed: int
    ) -> None:
        self._side, self._sizing, self._domains = side, sizing, domains
        self._undrawn, self._seed = undrawn, seed
        self._planner = Planner([side], sizing, domains, seed)

    def guesses(self) -> Fallbacks:
        """Probes for a model that came without inputs, the likeliest to run first."""
        signed = self._fallbacks(self._guessed_sizes(_MAX_GUESSES), "signed")
        switches = self._branch_values()[:1]
        signed = [
            replace(probe, fixed={**probe.fixed, **next(iter(switches), {})}) for probe in signed
        ]
        usual = [each for probe in signed for each in (probe, replace(probe, kind="positive"))]
        return [
            *usual,
            *(
                replace(p, kind=kind, cautious=False, fixed=self._undrawn)
                for p in signed[:1]
                for kind in KINDS
                if kind != "ties"
            ),
        ]

    def routine(self, base: Sizes, is_given: bool) -> Iterator[Fallbacks]:
        """What every check of the whole model runs: other sizes, each branch, and a few steps."""
        sizing = self._sizing
        doubled = list(sizing.around(base, 2, [*sizing.thirds(base), *SMALL]))
        if next(sizing.around(base, 1, ONES)) != base:
            yield self._fallbacks(iter(doubled), "varied")
            yield self._fallbacks(sizing.around(base, 1, ONES), "signed")
        else:
            # The sizes are at their least already, so one run can vary both size and values.
            unlike = [(doubled, "signed"), (doubled, "varied"), ([base], "negative")]
            yield [probe for sizes, kind in unlike for probe in self._fallbacks(iter(sizes), kind)]
        if len(sizing.symbols) > 1:
            yield self._fallbacks(sizing.around(base, 3, SMALL), "positive")
            yield [] if is_given else self._fallbacks(sizing.around(base, 1, LARGE), "signed")
        for fixed in self._branch_values():
            guesses = itertools.chain([base], self._guessed_sizes(_MAX_BRANCH_GUESSES))
            yield self._fallbacks(guesses, "varied", fixed)
        yield from self._steps(base)
        if sizing.leading:
            yield self._fallbacks(sizing.around(base, 0, SMALL[:1]), "signed")

    def _fallbacks(
        self, choices: Iterator[Sizes], kind: str, fixed: Feeds | None = None, **more: object
    ) -> list[Probe]:
        probes = self._planner.fallbacks(
            choices, kind, fixed={**self._undrawn, **(fixed or {})}, **more
        )
        return [probe for probe in probes if probe.elements <= _MAX_ELEMENTS]

    def _guessed_sizes(self, count: int) -> Iterator[Sizes]:
        marks = size_marks([self._side], self._sizing.symbols)
        constants = sorted({size for sizes in marks.values() for size in sizes})[-12:]
        return itertools.islice(
            self._sizing.guesses(constants, np.random.default_rng(self._seed)), count
        )

    def _branch_values(self) -> list[Feeds]:
        """Values of one-element inputs that lie on each side of what they are compared with."""
        found: list[Feeds] = []
        for name, dims in self._sizing.axes.items():
            domain = self._domains[name]
            if all(dim == 1 for dim in dims) and domain.container is None and not domain.table:
                marks = [mark + step for step in (0, 1, -1) for mark in domain.marks]
                for mark in (True, False) if domain.dtype.kind == "b" else dict.fromkeys(marks):
                    found.append({name: np.full((1,) * len(dims), mark).astype(domain.dtype)})
        return found[:_MAX_BRANCH_VALUES]

    def _steps(self, base: Sizes) -> Iterator[Fallbacks]:
        """A decoder's prompt on an empty cache, then single tokens on the cache that it left."""
        caches = find_caches(self._side.model, self._side.shapes)
        outputs = list(self._side.outputs)
        carried = {past.name or "": outputs.index(present) for past, present in caches.items()}
        lengths = (dim for name in carried for dim in self._sizing.axes.get(name, ()))
        pasts = {d.name for d in lengths if isinstance(d, Size) and d.name in self._sizing.free}
        others = [symbol for symbol in self._sizing.free if symbol not in pasts][:4]
        switches = [
            fixed for fixed in self._branch_values() if all(x.dtype == bool for x in fixed.values())
        ]
        past = 0
        for step, tokens in enumerate([_PROMPT, *[1] * _LATER_STEPS] if pasts else ()):
            start = {**base, **dict.fromkeys(self._sizing.leading, 2), **dict.fromkeys(pasts, past)}
            lengths_of = itertools.product(*([tokens, past + tokens, base[s]] for s in others))
            choices = [start | dict(zip(others, sizes, strict=True)) for sizes in lengths_of]
            # A mask is as long as the cache and the tokens together, and a memory keeps its length.
            choices.sort(
                key=lambda sizes: sum(
                    sizes[s] != self._role(s, base, pasts, tokens, past) for s in others
                )
            )
            flags = sorted(switches, key=lambda fixed: bool(*fixed.values()) != bool(step)) or [{}]
            more = {"carried": carried} if step else {}
            yield [
                p
                for fixed in flags
                for p in self._fallbacks(iter(choices), "varied", fixed, **more)
            ]
            past += tokens

    def _role(self, symbol: str, base: Sizes, pasts: set[str], tokens: int, past: int) -> int:
        """The likeliest length of `symbol` in a step: the ids come first, and floats are memory."""
        holders = [
            name
            for name, dims in self._sizing.axes.items()
            if any(getattr(d, "name", None) == symbol for d in dims)
        ]
        if any((self._domains[name].table or 0) > 1 for name in holders):
            return tokens
        return (
            base[symbol]
            if all(self._domains[name].dtype.kind == "f" for name in holders)
            else past + tokens
        )
