"""What is kept of each proposal, for the report."""

from dataclasses import dataclass, field

from graphopt.check.compare.exemptions import Exemption
from graphopt.check.evidence import Method, Verdict


@dataclass(frozen=True)
class NodeSketch:
    operator: str
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Drawing:
    """The nodes that went and came. `outputs` maps each old value to what stands for it."""

    before: list[NodeSketch]
    after: list[NodeSketch]
    outputs: dict[str, str]


@dataclass(frozen=True)
class RewriteRecord:
    """One proposal. The first of each kind has a `drawing`, up to a few for each rule.

    model: in the report of a folder, the one that it was made in.
    """

    id: int
    pass_name: str
    rule: str
    verdict: Verdict
    committed: bool
    nodes: list[str] = field(default_factory=list)
    removed: dict[str, int] = field(default_factory=dict)
    added: dict[str, int] = field(default_factory=dict)
    probes: int = 0
    error: float = 0.0
    reason: str = ""
    definitions: list[str] = field(default_factory=list)
    reproducer: str | None = None
    drawing: Drawing | None = None
    method: Method = Method.SAMPLED
    exceptions: list[Exemption] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    model: str = ""

    @property
    def kind(self) -> tuple[object, ...]:
        """What records have in common that one drawing stands for."""
        return self.pass_name, self.rule, self.verdict, *map(frozenset, (self.removed, self.added))


@dataclass(frozen=True)
class Hint:
    """Something that was found and left alone, at `count` places.

    It recommends `flags`, and asks for another `opset` if that is all that stands in the way.
    """

    pass_name: str
    count: int
    message: str
    nodes: list[str]
    opset: int | None = None
    flags: str = ""
