"""The proposals of a lossy pass: gathered in one run of it, and admitted in a second."""

import onnx_ir as ir

from graphopt.accuracy.metrics import LayerChoice
from graphopt.accuracy.search import Search
from graphopt.graph.change import Change
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import reads
from graphopt.rewrite.journal import Identity
from graphopt.rewrite.rewriter import Rewriter

_Key = tuple[str, tuple[str, ...]]
_SENSITIVE = "it costs too much accuracy for what it gains"


class Offers:
    def __init__(self) -> None:
        self.changes: dict[_Key, Change] = {}
        self.admitted: set[_Key] | None = None
        self._claimed: set[ir.Value] = set()

    def gather(self, identity: Identity, change: Change) -> bool:
        """Keep `change` for the search, unless an earlier one replaces any of the same values."""
        if self.admitted is not None or not self._claimed.isdisjoint(change.replace):
            return False
        self.changes[identity[1:3]] = change
        self._claimed.update(change.replace)
        return True

    def admit(self, identity: Identity) -> bool:
        """Whether the search chose this proposal. Each is admitted once."""
        is_chosen = identity[1:3] in (self.admitted or ())
        (self.admitted or set()).discard(identity[1:3])
        return is_chosen

    def choose(self, rw: Rewriter, form: str) -> None:
        changes = self.changes
        search = Search(
            rw,
            rw.calibration,
            list(changes),
            lambda keys: {old: new for key in keys for old, new in changes[key].replace.items()},
            lambda keys: {key: _worth(changes[key]) for key in keys},
        )
        self.admitted = set(search.best())
        for key, change in changes.items():
            node = next(iter(change.replace)).producer()
            name, operator = (node.name or key[1][0], node.op_type) if node else (key[1][0], "")
            outcome = (form, "") if key in self.admitted else ("float", _SENSITIVE)
            rw.calibration.choices.append(
                LayerChoice(name, operator, *outcome, search.sqnr.get(key))
            )
        if not self.admitted:
            rw.calibration.problems.append(
                f"no proposal of the pass {form} fits the budget; loosen that, or skip the pass"
            )


def _worth(change: Change) -> float:
    """The more nodes and weights it replaces, the more it is taken to gain."""
    tensors = (constant_tensor(value) for node in change.removed for value in reads(node))
    return (
        1.0 + len(change.removed) + sum(each.nbytes for each in tensors if each is not None) / 1e3
    )
