"""The one search behind every lossy form: which items may take it, within the budget?

An item is whatever a pass decides on: a layer, a weight, a proposal. The strains of single items
are taken to add up, and trial runs correct that.
"""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
import onnx_ir as ir

from graphopt.accuracy.calibration import Calibration
from graphopt.accuracy.metrics import decibels
from graphopt.base.types import Array
from graphopt.graph.builder import Builder

Item = TypeVar("Item", bound=Hashable)
Replacements = Mapping[ir.Value, ir.Value]

_CLOSE_ENOUGH = 0.88
_TRIALS = 6
_NEGLIGIBLE = 0.01
_NO, _YES = np.array(False), np.array(True)


class Search(Generic[Item]):
    """
    draft: what replaces which value when some items are chosen together.
    gains: the worth of each of some items beside the others. Those that do not pay are left out.
    alone: the replacements of one item by itself, if they are not those of `draft`.
    sqnr: the worst output's, for each item that has been measured alone.
    """

    def __init__(
        self,
        rw: Builder,
        calibration: Calibration,
        items: Sequence[Item],
        draft: Callable[[Sequence[Item]], Replacements],
        gains: Callable[[Sequence[Item]], Mapping[Item, float]],
        alone: Callable[[Item], Replacements] | None = None,
    ) -> None:
        self.sqnr: dict[Item, float] = {}
        self._rw, self._calibration, self._items = rw, calibration, items
        self._draft, self._gains = draft, gains
        self._alone = alone or (lambda item: draft([item]))
        self._strains: dict[Item, Array] = {}
        self._measured: dict[tuple[Item, ...], float] = {}

    def strain(self, items: Sequence[Item]) -> float:
        """The share of the budget that the model uses with these items, by a trial."""
        if (key := tuple(items)) not in self._measured:
            self._measured[key] = self._calibration.strain(self._draft(items))
        return self._measured[key]

    def predicted(self, items: Collection[Item]) -> float:
        return float(np.max(sum(self._strains[item] for item in items)))

    def best(self, most_runs: int = 96) -> list[Item]:
        """The largest choice found that holds the budget, which may be empty."""
        if not self._strains:
            everything = list(self._gains(self._items))
            if not everything or self.strain(everything) <= 1:
                return everything
        spent = self.strain([])
        if spent >= 1:
            return []
        if not self._strains:
            self.measure(self._calibration.fitting[:1], most_runs)
        return self._within_room(spent) or self._quietest()

    def measure(self, samples: Sequence[int], most_runs: int) -> None:
        """Find each item's strain. Many are measured in groups, and the worst groups are split."""
        rw, gates = self._rw, {}
        switched: dict[ir.Value, ir.Value] = {}
        for item in self._items:
            gates[item] = rw.value(_NO)
            for old, new in self._alone(item).items():
                switched[old] = _either(rw, gates[item], new, switched.get(old, old), old)
        with self._calibration.scoring(switched, list(gates.values()), samples) as score_with:
            groups: dict[tuple[Item, ...], Array] = {}

            def run(group: Sequence[Item]) -> None:
                score = score_with({gates[item]: _YES for item in group})
                groups[tuple(group)] = score.strains()
                if len(group) == 1:
                    self.sqnr[group[0]] = decibels(score.noise())

            size = math.ceil(len(self._items) / (most_runs // 4))
            size = 1 if len(self._items) <= most_runs else size
            for start in range(0, len(self._items), size):
                run(self._items[start : start + size])
            for _ in range((most_runs - len(groups)) // 2):
                divisible = (group for group in groups if len(group) > 1)
                worst = max(divisible, key=lambda group: groups[group].max(), default=None)
                if worst is None or groups[worst].max() < _NEGLIGIBLE:
                    break
                del groups[worst]
                run(worst[: len(worst) // 2])
                run(worst[len(worst) // 2 :])
        self._strains = {
            item: each / len(group) for group, each in groups.items() for item in group
        }

    def _within_room(self, spent: float) -> list[Item]:
        """Each trial shows by what factor the added-up strains are off, which sets the next."""
        room = allowance = 1 - spent
        passed, failed, tried = 0.0, math.inf, []
        best: list[Item] = []
        while (items := self._within(allowance)) and items not in tried:
            tried.append(items)
            added, predicted = self.strain(items) - spent, self.predicted(items)
            if added <= room:
                best, passed = items, predicted
            else:
                failed = predicted
            if best and (len(tried) >= _TRIALS or _CLOSE_ENOUGH * room <= added <= room):
                break
            allowance = predicted * 0.95 * room / added if added > 0 else math.inf
            if not best and len(tried) > 2:
                allowance /= 2
            elif best and failed < math.inf and not passed < allowance < failed:
                allowance = math.sqrt(passed * failed)
        return best

    def _within(self, allowance: float) -> list[Item]:
        """Drop the items with most strain for their gain, then take back any that still fit."""
        gains, dropped = self._gains(self._items), []
        while gains and self.predicted(gains) > allowance:
            term = int(np.argmax(sum(self._strains[item] for item in gains)))
            prices = {item: self._strains[item][term] / gain for item, gain in gains.items()}
            dropped.append(max(prices, key=prices.__getitem__))
            gains = self._gains([item for item in gains if item is not dropped[-1]])
        chosen = dict.fromkeys(gains)
        for item in reversed(dropped):
            wider = [*chosen, item]
            if self.predicted(wider) <= allowance and item in self._gains(wider):
                chosen[item] = None
        return [item for item in self._items if item in chosen]

    def _quietest(self) -> list[Item]:
        item = min(self._items, key=lambda each: self.predicted([each]))
        return [item] if self.strain([item]) <= 1 and self._gains([item]) else []


def _either(
    rw: Builder, gate: ir.Value, new: ir.Value, other: ir.Value, like: ir.Value
) -> ir.Value:
    """ONNX Runtime has no Where for booleans."""
    if rw.shapes.dtype(like) != ir.DataType.BOOL:
        return rw.op.Where(gate, new, other)
    return rw.op.Or(rw.op.And(gate, new), rw.op.And(rw.op.Not(gate), other))
