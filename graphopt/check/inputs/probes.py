"""Seeded inputs that tell two sides apart. A probe is a recipe, and is drawn where it runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator

from graphopt.base.types import Array
from graphopt.check.inputs.domains import Domain
from graphopt.check.inputs.generation import draw, usual_integers, varied
from graphopt.ort.arrays import Feeds, Shape, fetch

REAL = ("given", "captured")
ORDINARY = (*REAL, "varied", "signed", "positive", "negative")
EXTREME = ("tiny", "large", "wide", "offset", "huge")
BROADCAST = "broadcast"
"""An axis is 1, and others of its name are longer. The new side may fail here, but not differ."""
KINDS = ("signed", "positive", "negative", *EXTREME[:-1], "ties", "holes", "zeros")

_SEQUENCE_LENGTHS = (0, 1, 2, 5, 17, 130)


@dataclass(frozen=True)
class Probe:
    """Inputs of these `shapes` are drawn by `kind`, unless they are `fixed`.

    carried: inputs that take an output, by its position, from the probe before.
    cautious: integers are kept to what masks, lengths and indices usually hold, and divisors
        away from zero, where a quotient that sets a size would make a run take minutes.
    is_miniature: it is smaller than any real run, so it can pass but not fail.
    turn: tells apart the probes of one kind, which take turns at what does not fit into one.
    """

    kind: str
    shapes: Mapping[str, Shape]
    fixed: Feeds = field(default_factory=dict)
    carried: Mapping[str, int] = field(default_factory=dict)
    cautious: bool = True
    is_miniature: bool = False
    seed: tuple[int, int] = (0, 0)
    turn: int = 0

    @property
    def is_empty(self) -> bool:
        return any(0 in shape for shape in self.shapes.values())

    @property
    def flat_axes(self) -> int:
        return sum(shape.count(1) for shape in self.shapes.values())

    @property
    def elements(self) -> int:
        return max(map(math.prod, self.shapes.values()), default=0)

    def feeds(self, domains: Mapping[str, Domain]) -> dict[str, Any]:
        shared = np.random.default_rng(self.seed)
        # In every other scaled probe, inputs of one shape are equal.
        is_repeated = self.kind == "scaled" and self.turn % 2
        drawn = {
            name: self._drawn(
                domains[name], shape, np.random.default_rng(self.seed) if is_repeated else shared
            )
            for name, shape in self.shapes.items()
            if name not in self.fixed and name in domains
        }
        fixed = {name: fetch(stored) for name, stored in self.fixed.items()}
        if self.is_miniature:
            fixed = {name: _middle(array, self.shapes[name]) for name, array in fixed.items()}
        return drawn | fixed

    def _drawn(self, domain: Domain, shape: Shape, rng: Generator) -> Any:
        kind = self.kind if self.kind not in (*REAL, "varied", BROADCAST) else "signed"
        if kind == "absent" and domain.is_optional and (self.turn % 2 or rng.random() < 0.5):
            return None
        if isinstance(length := domain.container, int):
            if kind == "lengths":
                length = _SEQUENCE_LENGTHS[self.turn % len(_SEQUENCE_LENGTHS)]
            return [draw(domain, shape, kind, rng) for _ in range(length)]
        if isinstance(keys := domain.container, Sequence):
            return dict(zip(keys, draw(domain, (len(keys),), kind, rng).tolist(), strict=True))
        return domain.range.confine(self._tensor(domain, shape, kind, rng))

    def _tensor(self, domain: Domain, shape: Shape, kind: str, rng: Generator) -> Array:
        if domain.shape_only and domain.dtype != object:
            return np.zeros(shape, domain.dtype)
        like = fetch(domain.like)
        if like is not None and (not like.size or like.ndim != len(shape)):
            like = None
        if self.cautious and domain.dtype.kind in "iub":
            return usual_integers(domain, shape, kind, like, rng)
        if self.kind == "varied" and like is not None and domain.dtype.kind == "f":
            return varied(domain, shape, like, rng)
        drawn = draw(domain, shape, kind, rng, self.turn)
        if self.cautious and domain.is_divisor and domain.dtype.kind == "f":
            return np.asarray(drawn + np.sign(drawn))
        return drawn


Fallbacks: TypeAlias = Sequence[Probe]
"""Probes of which one is enough: the first on which the old side runs."""


def _middle(array: Array, shape: Shape) -> Array:
    pairs = zip(array.shape, shape, strict=True)
    return np.array(array[tuple(slice((n - k) // 2, (n + k) // 2) for n, k in pairs)])
