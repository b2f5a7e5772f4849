"""What a runtime accepts, and which passes suit it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from graphopt.base.spelling import operator_name

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphopt.graph.builder import Builder

Limit: TypeAlias = Callable[["Builder", "ir.Node"], str | None]
Review: TypeAlias = Callable[["Builder"], Iterable[str]]

_STANDARD_DOMAINS = ("", "ai.onnx.ml")


@dataclass(frozen=True)
class Target:
    """A place where models are deployed. Plugins supply targets through `graphopt_targets`.

    An operator is named "Gelu" if it is standard, and "com.microsoft::GroupNorm" if it is not.

    passes: the names of the passes that run by default.
    tunable: passes, on by default or not, that `--tune` tries both ways, in this order.
    opset: the opset to which an older model is raised, unless the user names one.
    newest_opset: the opset to which a newer model is lowered.
    operators: what may be written, within limits. A limit is a function of the model and a
        drafted node, and answers why the runtime cannot take the node, or None. A standard
        operator that is not listed has no limits; any other may not be written.
    limits: those that hold for every operator.
    avoids: standard operators that are not written, each with the reason.
    discourages: the like for operators that are only slow. Rules may ask, and are not held to it.
    layouts: the values of `--layout` that it has kernels for. The first is the default.
    notes: what the report says when an operator is written.
    last_opsets: operators that lose their kernel in newer opsets, each with the last that has one.
        A result that holds one is made at that opset, unless the user names another.
    unshared: operators of which equal nodes are never merged into one.
    computes_in_half: whether half-precision arithmetic pays. If not, only weights are stored so.
    integers_pay: whether every layer is faster in 8 bits. If not, a model of ONNX Runtime's CPU
        kernels says which are.
    provider: ONNX Runtime's provider that the target stands for, on which results are timed.
    runtimes: those in which each result is checked, if they are installed.
    names_tie_sizes: whether the runtime takes all sizes of one name for equal. Unrelated sizes of
        the inputs then get names of their own.
    screen: what the runtime would refuse in the finished model. Each answer is a problem.
    describe: what else the report says about the finished model.
    advise: what `inspect` suggests for a model, as flags of `optimize` and the finding behind them.
    """

    name: str
    description: str = ""
    passes: Sequence[str] = ()
    _: KW_ONLY
    tunable: Sequence[str] = ()
    opset: int | None = None
    newest_opset: int | None = None
    operators: Mapping[str, Sequence[Limit]] = field(default_factory=dict)
    limits: Sequence[Limit] = ()
    avoids: Mapping[str, str] = field(default_factory=dict)
    discourages: Mapping[str, str] = field(default_factory=dict)
    layouts: Sequence[str] = ("nchw",)
    notes: Mapping[str, str] = field(default_factory=dict)
    last_opsets: Mapping[str, int] = field(default_factory=dict)
    unshared: Sequence[str] = ()
    computes_in_half: bool = True
    integers_pay: bool = False
    provider: str | None = None
    runtimes: Sequence[str] = ()
    names_tie_sizes: bool = False
    screen: Review | None = None
    describe: Review | None = None
    advise: Callable[[Builder], Iterable[tuple[str, str]]] | None = None

    def writes(self, operator: str) -> bool:
        """Whether some nodes of `operator` may be written."""
        domain = operator.rpartition("::")[0]
        known = domain in _STANDARD_DOMAINS or operator in self.operators
        return known and operator not in self.avoids

    def objection(self, rw: Builder, node: ir.Node) -> str | None:
        """Why `node` should not be written for this target, or None if it may be."""
        operator = operator_name(node.domain, node.op_type)
        if not self.writes(operator):
            return self.avoids.get(operator, f"it has no {operator}")
        reasons = (limit(rw, node) for limit in (*self.operators.get(operator, ()), *self.limits))
        return next(filter(None, reasons), None)
