"""The one search behind every lossy form: which items may take it, within the budget?

An item is whatever a form decides on: a layer, a weight, a proposal. The shares of the budget that
single items use are taken to add up, and trial runs correct that.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from graphopt.accuracy.calibration import Calibration
from graphopt.accuracy.metrics import decibels
from graphopt.accuracy.trials import Replacements
from graphopt.base.progress import counting
from graphopt.base.types import Array

Item = TypeVar("Item", bound=Hashable)

# Parts of the room: with the first used, a choice is final; below the second, much is to spare.
_CLOSE_ENOUGH, _MUCH_TO_SPARE = 0.88, 0.6
_TRIALS, _TRIALS_TO_EXTEND, _TRIALS_TO_LAND = 6, 10, 32
_NEGLIGIBLE, _FEW_RUNS = 0.01, 24
_ROUGHLY, _EVIDENCE = 0.25, 3
# A choice that is not this much better than the best so far is not worth a trial.
_LEAST_ADVANCE = 1.002
# Up to this share of the budget, a choice is unlikely to miss it on other samples.
_SAFE = 0.4
# An item that shows no error on a few samples still counts, so that a miss always drops some.
_LEAST_SHARE = 1e-9


class Search(Generic[Item]):
    """
    draft: what replaces which value when some items are chosen together.
    gains: the worth of each of some items beside the others. Those that do not pay are left out.
    alone: the replacements of one item by itself, if they are not those of `draft`.
    milder: for an item, the earlier one that stands in for it. Only one of them is ever drafted.
    sqnr: the worst output's, for each item that has been measured alone.
    """

    def __init__(
        self,
        calibration: Calibration,
        items: Sequence[Item],
        draft: Callable[[Sequence[Item]], Replacements],
        gains: Callable[[Sequence[Item]], Mapping[Item, float]],
        alone: Callable[[Item], Replacements] | None = None,
        milder: Mapping[Item, Item] | None = None,
    ) -> None:
        self.sqnr: dict[Item, float] = {}
        self._calibration, self._items = calibration, items
        self._draft, self._gains, self._milder = draft, gains, milder or {}
        self._alone = alone or (lambda item: draft([item]))
        self._shares: dict[Item, Array] = {}
        self._trials: dict[tuple[Item, ...], float] = {}

    def used(self, items: Collection[Item]) -> float:
        """The share of the budget that the model uses with these items, by a trial."""
        if (key := tuple(self._boldest(items))) not in self._trials:
            self._trials[key] = self._calibration.used(self._draft(key))
        return self._trials[key]

    def predicted(self, items: Collection[Item]) -> float:
        """Where everything fitted at once, the shares are measured only now, and roughly."""
        if not self._shares:
            self.measure(self._calibration.fitting[:1], _FEW_RUNS)
        return float(np.max(sum(self._shares[item] for item in items)))

    def with_milder(self, items: Iterable[Item]) -> list[Item]:
        """`items` and all that stand in for them, in their order."""
        found = set(items)
        for item in reversed(self._items):
            if item in found and item in self._milder:
                found.add(self._milder[item])
        return [item for item in self._items if item in found]

    def best(self, most_runs: int = 96) -> list[Item]:
        """The largest choice found that holds the budget, which may be empty."""
        while (chosen := self._best(most_runs)) and self.used(chosen) > _SAFE:
            if self._calibration.confirms(self._draft(chosen)):
                break
            self._trials.clear()
        return chosen

    def _best(self, most_runs: int) -> list[Item]:
        if not self._shares:
            everything = list(self._gains(self._items))
            if not everything or self.used(everything) <= 1:
                return self._boldest(everything)
        spent = self.used([])
        if spent >= 1:
            return []
        if not self._shares:
            self.measure(self._calibration.fitting[:1], most_runs)
        return self._boldest(self._extended(self._by_prediction(spent), spent))

    def measure(self, samples: Sequence[int], most_runs: int) -> None:
        """Find each item's share. Many are measured in groups, and the worst groups are split."""
        groups: dict[tuple[Item, ...], Array] = {}

        def run(group: Sequence[Item]) -> None:
            replace = {old: new for item in group for old, new in self._alone(item).items()}
            score = self._calibration.score(replace, samples)
            groups[tuple(group)] = score.shares()
            if len(group) == 1 and score.accuracy("", 0).worst:
                self.sqnr[group[0]] = decibels(score.noise())

        for group in counting("measuring the layers", self._first_groups(most_runs)):
            run(group)
        splits = range(max(most_runs - len(groups), most_runs // 4) // 2)
        do_add_up = list[bool]()
        for _ in counting("looking closer at the sensitive ones", splits):
            divisible = (group for group in groups if len(group) > 1)
            worst = max(divisible, key=lambda group: groups[group].max(), default=None)
            if worst is None or groups[worst].max() < _NEGLIGIBLE:
                break
            both = groups.pop(worst)
            first, rest = worst[: len(worst) // 2], worst[len(worst) // 2 :]
            run(first)
            groups[rest] = np.maximum(both - groups[first], 0)
            slack = _ROUGHLY * both.max()
            # While shares have added up, a rest that is too large to be noise needs no run.
            if len(do_add_up) < _EVIDENCE or not all(do_add_up) or groups[rest].max() < slack:
                run(rest)
                do_add_up.append(abs(groups[first] + groups[rest] - both).max() < slack)
        whole = {item: each / len(group) for group, each in groups.items() for item in group}
        for item, share in whole.items():
            before = whole[self._milder[item]] if item in self._milder else 0
            self._shares[item] = np.maximum(share - before, _LEAST_SHARE)

    def _first_groups(self, most_runs: int) -> list[Sequence[Item]]:
        """Stand-ins seldom cost much, so they begin as one group."""
        bold = self._boldest(self._items)
        size = 1 if len(bold) <= most_runs else math.ceil(len(bold) / (most_runs // 4))
        groups = [bold[start : start + size] for start in range(0, len(bold), size)]
        return list(filter(None, [*groups, list(self._milder.values())]))

    def _boldest(self, items: Collection[Item]) -> list[Item]:
        kept = set(items).difference(self._milder[item] for item in items if item in self._milder)
        return [item for item in self._items if item in kept]

    def _by_prediction(self, spent: float) -> list[Item]:
        """Each trial shows by what factor the added-up shares are off, which sets the next."""
        room = allowance = 1 - spent
        passed, failed, tried = 0.0, math.inf, []
        best: list[Item] = []
        while (items := self._within(allowance)) and items not in tried:
            to_beat = self._worth(best)
            if to_beat <= self._worth(items) < _LEAST_ADVANCE * to_beat:
                break
            tried.append(items)
            added, predicted = self.used(items) - spent, self.predicted(items)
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

    def _worth(self, items: Sequence[Item]) -> float:
        return sum(self._gains(items).values())

    def _within(self, allowance: float) -> list[Item]:
        """Drop the items that use most for their gain, then take back any that still fit."""
        gains, dropped = self._gains(self._items), []
        while gains and self.predicted(gains) > allowance:
            term = int(np.argmax(sum(self._shares[item] for item in gains)))
            prices = {item: self._shares[item][term] / gains[item] for item in self._boldest(gains)}
            dropped.append(max(prices, key=prices.__getitem__))
            gains = self._gains([item for item in gains if item is not dropped[-1]])
        chosen = self.with_milder(gains)
        for item in reversed(dropped):
            wider = self.with_milder([*chosen, item])
            if self.predicted(wider) <= allowance and item in self._gains(wider):
                chosen = wider
        return chosen

    def _extended(self, best: list[Item], spent: float) -> list[Item]:
        """Where predictions misled, trials alone add items: in groups, which a miss halves."""
        gains, room = self._gains(self._items), 1 - spent
        rest = [item for item in gains if item not in best]
        rest.sort(key=lambda item: self.predicted([item]) / gains[item])
        quietest = sorted(rest, key=lambda item: self.predicted([item]))[:1]
        hopeful = [item for item in rest if self.predicted([item]) <= room]
        groups = [hopeful if hopeful or best else quietest]
        for trial in range(_TRIALS_TO_LAND):
            is_spent = best and self.used(best) - spent >= _MUCH_TO_SPARE * room
            if not groups or is_spent or (best and trial >= _TRIALS_TO_EXTEND):
                break
            group = groups.pop()
            wider = list(self._gains(self.with_milder([*best, *group])))
            if self.used(wider) <= 1:
                best = wider
            elif len(group) > 1:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
            else:  # That was the cause of the misses, so the others may fit together.
                groups = [[item for other in reversed(groups) for item in other]] * bool(groups)
        return best
