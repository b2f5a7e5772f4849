"""Holding a model's results to a budget, against what the exact model gave."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from graphopt.accuracy.budget import Budget
from graphopt.accuracy.decoding import Decoder
from graphopt.accuracy.metrics import Accuracy, AccuracyMeter, OutputAccuracy, divergence
from graphopt.accuracy.trial import SampleError
from graphopt.base.types import Array
from graphopt.base.units import counted
from graphopt.ort.arrays import Feeds, fetch

Run = Callable[[Feeds], Sequence[Any]]

_LATER_STEPS = 4
_TINY_SHARE = 1e-9
HOPELESS = 1e6
"""The share of the budget of a result that fails or is not finite."""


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
        """A run of the exact model, and for a decoder the steps that follow."""
        first = Step(feeds, run(feeds)[: len(self.names)])
        later: list[Step] = []
        with suppress(SampleError):
            later.extend(islice(self._steps_after(run, first), _LATER_STEPS))
        return [Step(feeds, self._without_caches(first.outputs)), *later] if later else [first]

    def _steps_after(self, run: Run, step: Step) -> Iterator[Step]:
        """Steps tell of the caches only if they give numbers, and other ones for other caches."""
        decoder, feeds, outputs = self.decoder, step.feeds, step.outputs
        while decoder and self.cached and (others := decoder.following(feeds, outputs)):
            caches = decoder.carried(feeds, outputs)
            outputs = run(others | caches)[: len(self.names)]
            if (logits := decoder.logits(outputs)) is None or np.isnan(logits).any():
                return
            if feeds is step.feeds:
                spoilt = {name: -fetch(cache) for name, cache in caches.items()}
                if np.array_equal(logits, decoder.logits(run(others | spoilt))):  # type: ignore[arg-type]
                    return
            feeds = others | caches
            yield Step(others, self._without_caches(outputs))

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
        self._meters = [AccuracyMeter([name]) for name in [*scorer.names] * 2]
        self._divergences = np.zeros((2 * count, 2))
        self._seen: set[int] = set()
        self._errors: list[float] = []
        self._has_floats = False

    def add(self, expected: Sequence[Any], actual: Sequence[Any], is_later: bool) -> None:
        names, budget = self._scorer.names, self._scorer.budget
        for at, (exact, lossy) in enumerate(zip(expected, actual, strict=False)):
            if exact is None and at in self._scorer.cached:
                continue
            self._seen.add(slot := at + is_later * len(names))
            self._meters[slot].add([exact], [lossy])
            if at not in self._scorer.cached and not self._has_floats:
                self._has_floats = self._meters[slot].outputs()[0].sqnr is not None
            if budget.bounds_divergence(names[at]):
                self._divergences[slot] += divergence(exact, lossy)
        if budget.metric is not None:
            kept = [at for at, exact in enumerate(expected) if exact is not None]
            sides = ({names[at]: side[at] for at in kept} for side in (expected, actual))
            self._errors.append(budget.error(*sides))

    def shares(self, margin: float = 1.0) -> Array:
        """Each measure as a share of what the budget allows. Those of separate errors add up.

        Divergence and agreement vary much from sample to sample, and get only `margin` of theirs.
        """
        found = [self._shares(slot, margin) for slot in range(len(self._meters))]
        if self._errors:
            found.append([max(self._mean_error(), 0) / (self._scorer.budget.max_metric or 1e-30)])
        return np.asarray(np.nan_to_num(np.concatenate(found), nan=HOPELESS).clip(max=HOPELESS))

    def noise(self) -> float:
        """The power of the worst output's error, as a share of its own."""
        return max(float(meter.noise()[0]) for meter in self._meters)

    def accuracy(self, source: str, samples: int) -> Accuracy:
        count, budget = len(self._scorer.names), self._scorer.budget
        rows = [self._row(slot) for slot in sorted(self._seen) if slot < count]
        if later := [slot for slot in sorted(self._seen) if slot >= count]:
            worst = max(later, key=lambda slot: max(self._shares(slot, 1)))
            row = self._row(worst)
            name = f"{counted(len(self._scorer.cached), 'cache')}, by later {row.name}"
            rows.append(replace(row, name=name))
        metric = self._mean_error() if self._errors else None
        return Accuracy(budget.default_sqnr, source, samples, rows, [], metric, budget.max_metric)

    def _mean_error(self) -> float:
        return float(np.mean(self._errors))

    def _row(self, slot: int) -> OutputAccuracy:
        [row], (total, rows) = self._meters[slot].outputs(), self._divergences[slot]
        row = self._scorer.budget.applied(row, self._has_floats)
        is_measured = rows and row.max_kl is not None
        return replace(row, kl=min(float(total / rows), HOPELESS)) if is_measured else row

    def _shares(self, slot: int, margin: float) -> list[float]:
        row, shares = self._row(slot), [0.0, 0.0, 0.0]
        if row.min_sqnr is not None:
            shares[0] = self._meters[slot].noise()[0] * 10 ** min(row.min_sqnr / 10, 30)
        if row.kl is not None and row.max_kl is not None:
            shares[1] = row.kl / row.max_kl / margin
        if row.agreement is not None and row.min_agreement is not None:
            shares[2] = (1 - row.agreement) / max(1 - row.min_agreement, _TINY_SHARE) / margin
        return shares
