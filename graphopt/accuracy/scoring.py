"""Holding a model's results to a budget, against what the exact model gave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphopt.accuracy.budget import Budget
from graphopt.accuracy.decoding import Decoder
from graphopt.accuracy.metrics import Accuracy, AccuracyMeter, OutputAccuracy, divergence
from graphopt.accuracy.trial import SampleError
from graphopt.base.types import Array
from graphopt.base.units import counted
from graphopt.ort.arrays import Feeds, fetch, is_float

Run = Callable[[Feeds], Sequence[Any]]

_LATER_STEPS = 4
HOPELESS = 1e6
"""The strain of a result that fails or is not finite."""


@dataclass(frozen=True)
class Step:
    """What the exact model took and gave. Later steps leave out the caches."""

    feeds: Feeds
    outputs: Sequence[Any]


class Scorer:
    def __init__(self, budget: Budget, names: Sequence[str], decoder: Decoder | None) -> None:
        self.budget, self.names, self.decoder = budget, names, decoder
        cached = decoder.caches.values() if decoder else ()
        self.cached = {at for at in cached if not budget.names(names[at])}

    def record(self, run: Run, feeds: Feeds) -> list[Step]:
        """A run of the exact model, and for a decoder the steps that follow, as far as they run."""
        outputs = run(feeds)[: len(self.names)]
        steps = [Step(feeds, outputs)]
        while self.decoder and self.cached and len(steps) <= _LATER_STEPS:
            if (others := self.decoder.following(feeds, outputs)) is None:
                break
            feeds = others | self.decoder.carried(feeds, outputs)
            try:
                outputs = run(feeds)[: len(self.names)]
            except SampleError:
                break
            steps.append(Step(others, self._without_caches(outputs)))
        if len(steps) > 1:
            steps[0] = Step(steps[0].feeds, self._without_caches(steps[0].outputs))
        return steps

    def replay(self, run: Run, steps: Sequence[Step], *scores: "Score") -> None:
        """Run the same steps, each on the model's own caches."""
        feeds = steps[0].feeds
        for number, step in enumerate(steps):
            feeds = {**feeds, **step.feeds}
            actual = run(feeds)
            for score in scores:
                score.add(list(map(fetch, step.outputs)), actual, is_later=number > 0)
            if self.decoder and len(steps) > 1:
                feeds = self.decoder.carried(feeds, actual)

    def _without_caches(self, outputs: Sequence[Any]) -> list[Any]:
        return [None if at in self.cached else each for at, each in enumerate(outputs)]


class Score:
    """Differences pooled over samples: for each output, and again for it in later steps."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, count = scorer, len(scorer.names)
        self._limits = [scorer.budget.limits(name) for name in scorer.names] * 2
        self._meters = [AccuracyMeter([name]) for name in [*scorer.names] * 2]
        self._divergences = np.zeros((2 * count, 2))
        self._seen: set[int] = set()
        self._errors: list[float] = []

    def add(self, expected: Sequence[Any], actual: Sequence[Any], is_later: bool) -> None:
        names, budget = self._scorer.names, self._scorer.budget
        for at, (exact, lossy) in enumerate(zip(expected, actual, strict=False)):
            if exact is None and at in self._scorer.cached:
                continue
            self._seen.add(slot := at + is_later * len(names))
            self._meters[slot].add([exact], [lossy])
            if self._limits[slot][1] is not None and is_float(exact):
                self._divergences[slot] += divergence(exact, lossy)
        if budget.metric is not None:
            kept = [at for at, exact in enumerate(expected) if exact is not None]
            sides = ({names[at]: side[at] for at in kept} for side in (expected, actual))
            self._errors.append(budget.error(*sides))

    def strains(self, kl_share: float = 1.0) -> Array:
        """Each measure as a share of what the budget allows. Those of separate errors add up."""
        found = []
        for meter, (sqnr, kl), (total, rows) in zip(
            self._meters, self._limits, self._divergences, strict=True
        ):
            found.append(0.0 if sqnr is None else meter.noise()[0] * 10 ** min(sqnr / 10, 30))
            found.append(total / rows / kl / kl_share if kl and rows else 0.0)
        if self._errors:
            found.append(
                max(float(np.mean(self._errors)), 0) / (self._scorer.budget.max_metric or 1e-30)
            )
        return np.asarray(np.nan_to_num(found, nan=HOPELESS).clip(max=HOPELESS))

    def noise(self) -> float:
        """The power of the worst output's error, as a share of its own."""
        return max(float(meter.noise()[0]) for meter in self._meters)

    def accuracy(self, source: str, samples: int) -> Accuracy:
        count, budget = len(self._scorer.names), self._scorer.budget
        rows = [self._row(slot) for slot in sorted(self._seen) if slot < count]
        if later := [slot for slot in self._seen if slot >= count]:
            strains = self.strains()[: 4 * count].reshape(-1, 2).max(1)
            row = self._row(max(later, key=lambda slot: strains[slot]))
            name = f"{counted(len(self._scorer.cached), 'cache')}, by later {row.name}"
            rows.append(replace(row, name=name))
        metric = float(np.mean(self._errors)) if self._errors else None
        return Accuracy(budget.default_sqnr, source, samples, rows, [], metric, budget.max_metric)

    def _row(self, slot: int) -> OutputAccuracy:
        [row], (sqnr, kl) = self._meters[slot].outputs(), self._limits[slot]
        total, rows = self._divergences[slot]
        measured = min(float(total / rows), HOPELESS) if rows else None
        return replace(row, kl=measured, min_sqnr=sqnr, max_kl=kl)
