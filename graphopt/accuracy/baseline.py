"""What trials are scored against. A score that an earlier run found costs no run of either side."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from graphopt.accuracy.scoring import Run, Score, Scorer, Step, Tally
from graphopt.accuracy.trial import Trial
from graphopt.base.progress import counting
from graphopt.check.execute.context import Context
from graphopt.ort.arrays import Feeds, size_of


class Baseline:
    """The steps of the `exact` trial on each sample, recorded when they are first needed."""

    def __init__(
        self, exact: Trial, samples: Sequence[Feeds], scorer: Scorer, context: Context
    ) -> None:
        self._exact, self._samples, self._scorer, self._context = exact, samples, scorer, context
        self._steps: dict[int, list[Step]] = {}
        self._digests: dict[int, bytes] = {}

    def digest_of(self, sample: int) -> bytes:
        if sample not in self._digests:
            self._digests[sample] = self._context.recall.digest(dict(self._samples[sample]))
        return self._digests[sample]

    def traffic(self, sample: int) -> int:
        """About how many bytes go in and out to score it."""

        def counted() -> int:
            self._record([sample])
            [first, *_] = steps = self._steps[sample]
            return len(steps) * sum(map(size_of, (*first.outputs, *first.feeds.values())))

        return self._context.recall(self._causes(sample), counted)

    def tallies(self, trial: Trial, samples: Sequence[int], stage: str = "") -> dict[int, Tally]:
        """How `trial` differs on each sample, with the steps that follow."""

        def tallied(missing: Sequence[int]) -> Iterator[Tally]:
            for sample in counting(stage, missing):
                yield self._tally(partial(trial.run_on, sample=sample), self._steps[sample])

        return self._recalled(trial.digest, samples, tallied)

    def first_tallies(
        self, trial: Trial, samples: Sequence[int], shortcut: Callable[[], Trial | None]
    ) -> dict[int, Tally]:
        """The same without further steps. A `shortcut` gives the outputs of `trial` sooner."""

        def tallied(missing: Sequence[int]) -> Iterator[Tally]:
            with shortcut() or trial as quickest:
                for sample in missing:
                    yield self._tally(partial(_run, quickest, sample), self._steps[sample][:1])

        return self._recalled((trial.digest, "first step"), samples, tallied)

    def failure(self, sample: int) -> Tally:
        """What counts for a trial that does not run."""
        self._record([sample])
        return self._tally(lambda _: [[]] * len(self._scorer.names), self._steps[sample][:1])

    def _tally(self, run: Run, steps: Sequence[Step]) -> Tally:
        self._scorer.replay(run, steps, score := Score(self._scorer))
        return score.tally

    def _recalled(
        self,
        trial: object,
        samples: Sequence[int],
        tallied: Callable[[Sequence[int]], Iterator[Tally]],
    ) -> dict[int, Tally]:
        """What a metric makes of the outputs, only its own code knows."""
        recall, is_pure = self._context.recall, self._scorer.budget.metric is None
        causes = {sample: (*self._causes(sample), trial) for sample in samples}
        found = {sample: recall.get(each) for sample, each in causes.items() if is_pure}
        if missing := [sample for sample in causes if found.get(sample) is None]:
            self._record(missing)
            for sample, tally in zip(missing, tallied(missing), strict=True):
                found[sample] = tally
                if is_pure:
                    recall.keep(causes[sample], tally)
        return found

    def _causes(self, sample: int) -> tuple[object, ...]:
        return self._exact.digest, self._scorer.measures, self.digest_of(sample)

    def _record(self, samples: Sequence[int]) -> None:
        """The session is closed again before another opens, since each holds a whole model."""
        with self._exact:
            for sample in (each for each in samples if each not in self._steps):
                run = partial(self._exact.run_on, sample=sample)
                self._steps[sample] = [
                    Step(step.feeds, list(map(self._context.store, step.outputs)))
                    for step in self._scorer.record(run, self._samples[sample])
                ]


def _run(trial: Trial, sample: int, _: Feeds) -> list[Any]:
    return trial.run(sample)
