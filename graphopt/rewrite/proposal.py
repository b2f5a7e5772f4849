"""What a rule answers: a rewrite, or the reason why there is none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Decline(Exception):
    """Why a rule leaves a match alone. Return it, or raise it from any depth.

    With `hint`, the report counts the places and prints "<count> <reason>", so word the reason to
    follow a number. A graph rule yields it, and names the place with `at`.
    """

    def __init__(self, reason: str, *, hint: bool = False, at: ir.Node | None = None) -> None:
        super().__init__(reason)
        self.reason, self.hint, self.at = reason, hint, at


class InvalidRewrite(Exception):
    """A proposal that cannot be part of a graph, whatever it computes.

    A graph rule may yield one, to have it recorded as a rejection.
    """


@dataclass(eq=False)
class Rewrite:
    """A proposal. All of it lands, or none of it; what it leaves unused goes with it.

    replace: each old value, and the value or array that takes its place.
    shared: upstream nodes that make the rewrite right. Whatever the rule reached through its
        pattern, `rw.match` or `rw.producer` is shared already.
    downstream: later nodes that the model cannot avoid. Probes on which they fail are not used.
    remove: nodes and weights that nothing uses.
    note: something that the report should say when the rewrite lands.
    tentative: a guess. It lands if it is verified, and else leaves no trace in the report.
    error: makes the rewrite lossy. A bound on the root mean square by which any replaced value
        moves on the fitting samples. It counts only in `Phase.QUANTIZE`, under a budget.
    committed: set by the engine, for a graph rule to read after its `yield`.
    """

    replace: Mapping[ir.Value, ir.Value | Array] = field(default_factory=dict)
    shared: Sequence[ir.Node] = ()
    downstream: Sequence[ir.Node] = ()
    remove: Sequence[ir.Node | ir.Value] = ()
    note: str = ""
    tentative: bool = False
    error: float | None = None
    committed: bool = field(default=False, init=False)


Replacement: TypeAlias = (
    ir.Value
    | Array
    | Sequence[ir.Value | Array]
    | Mapping[ir.Value, ir.Value | Array]
    | Rewrite
    | Decline
    | InvalidRewrite
    | None
)


def as_rewrite(answer: object, root: ir.Node | None) -> Rewrite:
    """Spell out a rule's short answer: bare values replace the outputs of the matched root."""
    if isinstance(answer, Rewrite):
        return answer
    if isinstance(answer, InvalidRewrite):
        raise answer
    if isinstance(answer, Mapping):
        return Rewrite(answer)
    if isinstance(answer, ir.Value | np.ndarray | np.generic):
        answer = [answer]
    if root is not None and isinstance(answer, list | tuple):
        return Rewrite(dict(zip(root.outputs, answer, strict=False)))
    raise TypeError(f"a rule must answer with values or a Rewrite, not {type(answer).__name__}")
