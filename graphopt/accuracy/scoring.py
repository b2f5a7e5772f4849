"""Holding a model's results to a budget, against what the exact model gave."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from graphopt.accuracy.budget import Budget
from graphopt.accuracy.decoding import Decoder, Step
from graphopt.accuracy.metrics import Accuracy, AccuracyMeter, OutputAccuracy, divergence
from graphopt.accuracy.runs import Run, SampleError
from graphopt.base.types import Array
from graphopt.base.units import counted
from graphopt.ort.arrays import Feeds, fetch

_LATER_STEPS = 4
_TINY_SHARE = 1e-9
HOPELESS = 1e6
"""The share of the budget of a result that fails or is not finite."""


class Scorer:
    def __init__(self, budget: Budget, names: Sequence[str], decoder: Decoder | None) -> None:
        self.budget, self.names, self.decoder = budget, names, decoder
        cached = decoder.caches.values() if decoder else ()
        self.cached = {at for at in cached if not budget.names(names[at])}

    @property
    def measures(self) -> object:
        """All of the budget that a `Tally` depends on, unless it has a metric."""
        return self.names, sorted(self.cached), list(map(self.budget.bounds_divergence, self.names))

    @property
    def without_metric(self) -> "Scorer":
        """The user's function cannot go to the worker."""
        return Scorer(replace(self.budget, metric=None), self.names, self.decoder)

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

    def tally(self, run: Run, steps: Sequence[Step]) -> "Tally":
        """Run the same steps, each on the model's own caches."""
        feeds, score = steps[0].feeds, Score(self)
        for number, step in enumerate(steps):
            feeds = {**feeds, **step.feeds}
            actual = run(feeds)
            score.add(list(map(fetch, step.outputs)), actual, is_later=number > 0)
            if self.decoder and len(steps) > 1:
                feeds = self.decoder.carried(feeds, actual)
        return score.tally

    def _without_caches(self, outputs: Sequence[Any]) -> list[Any]:
        return [None if at in self.cached else each for at, each in enumerate(outputs)]


class Tally:
    """Differences under no limit, in a slot for each output and another for its later steps."""

    def __init__(self) -> None:
        self.meters: dict[int, AccuracyMeter] = {}
        self.divergences: dict[int, Array] = {}
        self.errors: list[float] = []

    def meter(self, slot: int) -> AccuracyMeter:
        return self.meters.setdefault(slot, AccuracyMeter([""]))

    def add_divergence(self, slot: int, total_and_rows: ArrayLike) -> None:
        self.divergences[slot] = np.add(self.divergences.get(slot, 0.0), total_and_rows)


class Score:
    """Differences pooled over samples, and held to the budget."""

    def __init__(self, scorer: Scorer, parts: Iterable[Tally] = ()) -> None:
        self._scorer, self.tally = scorer, Tally()
        for part in parts:
            for slot, meter in part.meters.items():
                self.tally.meter(slot).pool(meter)
            for slot, sums in part.divergences.items():
                self.tally.add_divergence(slot, sums)
            self.tally.errors += part.errors

    def add(self, expected: Sequence[Any], actual: Sequence[Any], is_later: bool) -> None:
        names, budget = self._scorer.names, self._scorer.budget
        for at, (exact, lossy) in enumerate(zip(expected, actual, strict=False)):
            if exact is None and at in self._scorer.cached:
                continue
            self.tally.meter(slot := at + is_later * len(names)).add([exact], [lossy])
            if budget.bounds_divergence(names[at]):
                self.tally.add_divergence(slot, divergence(exact, lossy))
        if budget.metric is not None:
            kept = [at for at, exact in enumerate(expected) if exact is not None]
            sides = ({names[at]: side[at] for at in kept} for side in (expected, actual))
            self.tally.errors.append(budget.error(*sides))

    def shares(self, margin: float = 1.0) -> Array:
        """Each measure as a share of what the budget allows. Those of separate errors add up.

        Divergence and agreement vary much from sample to sample, and get only `margin` of theirs.
        """
        rows, found = self._rows(), np.zeros((2 * len(self._scorer.names), 3))
        for slot, row in rows.items():
            found[slot] = self._shares(slot, row, margin)
        limit = self._scorer.budget.max_metric or 1e-30
        others = [max(self._mean_error(), 0) / limit] if self.tally.errors else []
        return np.asarray(np.nan_to_num(np.append(found, others), nan=HOPELESS).clip(max=HOPELESS))

    def noise(self) -> float:
        """The power of the worst output's error, as a share of its own."""
        return max((float(meter.noise()[0]) for meter in self.tally.meters.values()), default=0.0)

    def accuracy(self, source: str, samples: int) -> Accuracy:
        count, budget, found = len(self._scorer.names), self._scorer.budget, self._rows()
        rows = [row for slot, row in found.items() if slot < count]
        if later := [pair for pair in found.items() if pair[0] >= count]:
            _, row = max(later, key=lambda pair: max(self._shares(pair[0], pair[1], 1)))
            name = f"{counted(len(self._scorer.cached), 'cache')}, by later {row.name}"
            rows.append(replace(row, name=name))
        metric = self._mean_error() if self.tally.errors else None
        return Accuracy(budget.default_sqnr, source, samples, rows, [], metric, budget.max_metric)

    def _mean_error(self) -> float:
        return float(np.mean(self.tally.errors))

    def _rows(self) -> dict[int, OutputAccuracy]:
        names, cached = self._scorer.names, self._scorer.cached
        rows = {
            slot: replace(meter.outputs()[0], name=names[slot % len(names)])
            for slot, meter in sorted(self.tally.meters.items())
        }
        own = (row for slot, row in rows.items() if slot % len(names) not in cached)
        has_floats = any(row.sqnr is not None for row in own)
        for slot, row in rows.items():
            rows[slot] = self._scorer.budget.applied(row, has_floats)
            total, count = self.tally.divergences.get(slot, (0, 0))
            if count and rows[slot].max_kl is not None:
                rows[slot] = replace(rows[slot], kl=min(float(total / count), HOPELESS))
        return rows

    def _shares(self, slot: int, row: OutputAccuracy, margin: float) -> list[float]:
        shares = [0.0, 0.0, 0.0]
        if row.min_sqnr is not None:
            shares[0] = self.tally.meters[slot].noise()[0] * 10 ** min(row.min_sqnr / 10, 30)
        if row.kl is not None and row.max_kl is not None:
            shares[1] = row.kl / row.max_kl / margin
        if row.agreement is not None and row.min_agreement is not None:
            shares[2] = (1 - row.agreement) / max(1 - row.min_agreement, _TINY_SHARE) / margin
        return shares
