"""What a check concludes."""

import enum
from dataclasses import dataclass, field
from typing import Any

from graphopt.accuracy.metrics import Accuracy
from graphopt.check.compare.exemptions import Exemption
from graphopt.ort.placement import Placement


class Verdict(enum.StrEnum):
    VERIFIED = "verified"
    REJECTED = "rejected"
    UNCHECKED = "unchecked"


class Method(enum.StrEnum):
    PROVED = "proved"
    SAMPLED = "sampled"
    MEASURED = "measured"


@dataclass(frozen=True)
class Difference:
    """Where two sides differ: the output, both values, and the inputs that expose it."""

    output: str
    index: tuple[int, ...] | None
    expected: str
    actual: str
    tolerance: float | None
    kind: str
    inputs: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Evidence:
    """The answer to a claim. It is true only if the claim was `verified`.

    shapes: the input shapes of each distinct size that was run.
    error: the largest difference over the output's scale, on the given or the ordinary inputs.
    noise_floor: how far rounding moves the old side itself, if that had to be measured.
    accuracy: the figures behind the verdict, where a budget stood in for the tolerance.
    placement: where the nodes of the model ran, if the provider is not the CPU.
    failing_shapes: input shapes that the old side declares, and on which it fails.
    left_out: the probes that were not run, for their cost.
    """

    verdict: Verdict
    provider: str = ""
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
    method: Method = Method.SAMPLED
    exceptions: tuple[Exemption, ...] = ()
    failing_shapes: list[dict[str, list[int]]] = field(default_factory=list)
    left_out: tuple[str, ...] = ()
    reproducer: str | None = None

    def __bool__(self) -> bool:
        return self.verdict is Verdict.VERIFIED
