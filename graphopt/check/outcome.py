"""What checks conclude."""

import enum
from dataclasses import dataclass, field
from typing import Any

from graphopt.check.accuracy import Accuracy
from graphopt.ort.placement import Placement


class Verdict(enum.StrEnum):
    VERIFIED = "verified"
    REJECTED = "rejected"
    UNCHECKED = "unchecked"


@dataclass(frozen=True)
class Outcome:
    """The check of one rewrite. `error` is the largest difference over the output's scale."""

    verdict: Verdict
    reason: str = ""
    probes: int = 0
    error: float = 0.0
    definitions: tuple[str, ...] = ()
    warning: str = ""
    reproducer: str | None = None


@dataclass(frozen=True)
class Difference:
    """Where two models differ: the output, both values, and the inputs that expose it."""

    output: str
    index: tuple[int, ...] | None
    expected: str
    actual: str
    tolerance: float | None
    kind: str
    inputs: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Comparison:
    """The check of a whole model against a reference. It is true only if it is `verified`.

    shapes: the input shapes of each distinct size that was run.
    error: the largest difference over the output's scale, on the given or most ordinary inputs.
    noise_floor: how far the reference itself moves under jitter, if that had to be measured.
    accuracy: the figures behind the verdict, where a budget stood in for the tolerance.
    placement: where the nodes of the model ran, if the provider is not the CPU.
    """

    verdict: Verdict
    provider: str
    reason: str = ""
    samples: int = 0
    given_samples: int = 0
    shapes: list[dict[str, list[int]]] = field(default_factory=list)
    error: float = 0.0
    noise_floor: float | None = None
    difference: Difference | None = None
    definitions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    accuracy: Accuracy | None = None
    device: str = ""
    placement: Placement | None = None

    def __bool__(self) -> bool:
        return self.verdict is Verdict.VERIFIED
