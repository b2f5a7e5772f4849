"""What the region and whole-model jobs share: jittered reruns, and the form of an answer."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.check.compare import Mismatch, jitter
from graphopt.check.probes import WELL_CONDITIONED
from graphopt.ort.arrays import Stored, fetch
from graphopt.ort.session import Program


class Rounding(enum.Enum):
    """How a reference responds to jitter."""

    NONE = enum.auto()
    """It only moves, picks and compares values, so jitter would excuse real mistakes."""
    SMOOTH = enum.auto()
    TIES = enum.auto()
    """It also compares values, so equal ones must be jittered alike."""


@dataclass(frozen=True)
class Failure:
    """Inputs on which the new side is wrong: it gives a `Mismatch`, or fails with a message."""

    kind: str
    feeds: Mapping[str, Stored]
    problem: Mismatch | str
    is_near: bool = False

    @property
    def may_be_the_kernel(self) -> bool:
        """Whether a less accurate kernel could explain it, should the definitions agree."""
        return self.is_near or self.kind not in WELL_CONDITIONED


class Jitter:
    """One trial's jitter."""

    def __init__(self, rounding: Rounding, trial: int) -> None:
        self._rng = np.random.default_rng(trial)
        self._salt = int(self._rng.integers(1 << 32)) if rounding is Rounding.TIES else None

    def of(self, feeds: Mapping[str, Stored]) -> dict[str, Any]:
        return {name: jitter(fetch(item), self._rng, self._salt) for name, item in feeds.items()}

    def weights(self, program: Program) -> dict[str, Any]:
        return self.of({name: program.weights[name] for name in program.jitterable})
