"""What a runtime accepts, and which passes suit it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A place where models are deployed. Plugins supply targets through `graphopt_targets`."""

    name: str
    description: str = ""
    passes: Sequence[str] = ()
