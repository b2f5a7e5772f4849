"""What a check concludes."""

import enum
from dataclasses import dataclass, field
from typing import Any

from graphopt.accuracy.generation import Generation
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


class Outcome(enum.StrEnum):
    """A `Verdict`, or that a runtime built the model and cannot run it."""

    VERIFIED = "verified"
    BUILT = "built"
    REJECTED = "rejected"
    UNCHECKED = "unchecked"


@dataclass(frozen=True)
class RuntimeCheck:
    """What one runtime made of a model. It is true if that was verified or built there.

    is_failure: the model does not load or run there.
    original_fault: what is wrong there with the original, if anything is.
    model: in a folder, which one it is about.
    inputs: those on which the model went wrong.
    """

    name: str
    version: str
    verdict: Outcome
    reason: str = ""
    samples: int = 0
    error: float = 0.0
    accuracy: Accuracy | None = None
    is_failure: bool = False
    original_fault: str = ""
    model: str = ""
    inputs: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.verdict in (Outcome.VERIFIED, Outcome.BUILT)

    @property
    def problem(self) -> str:
        too = self.is_failure and self.verdict is Outcome.UNCHECKED
        return f"in {self.name} {self.version}, {'like the original, ' * too}{self.reason}"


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
    runtimes: what the further runtimes of `verify` made of the new side.
    generation: from `verify`, what the sides generate.
    models: for a folder, the evidence on each model.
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
    runtimes: tuple[RuntimeCheck, ...] = ()
    generation: list[Generation] = field(default_factory=list)
    models: dict[str, "Evidence"] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.verdict is Verdict.VERIFIED
