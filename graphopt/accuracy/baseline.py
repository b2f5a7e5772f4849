"""What trials are scored against. A score that an earlier run found costs no run of either side."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from graphopt.accuracy.decoding import Step
from graphopt.accuracy.scoring import Scorer, Tally
from graphopt.accuracy.trial import Trial
from graphopt.base.progress import counting
from graphopt.check.execute.context import Context
from graphopt.ort.arrays import Feeds, size_of
from graphopt.ort.threads import in_parallel

R = TypeVar("R")


class Baseline:
    """The steps of the `exact` trial on each sample, recorded when they are first needed."""

    def __init__(
        self, exact: Trial, samples: Sequence[Feeds], scorer: Scorer, context: Context
    ) -> None:
        self._exact, self._samples, self.scorer, self._context = exact, samples, scorer, context
        self._steps: dict[int, list[Step]] = {}
        self._digests: dict[int, bytes] = {}

    def digest_of(self, sample: int) -> bytes:
        if sample not in self._digests:
            self._digests[sample] = self._context.recall.digest(dict(self._samples[sample]))
        return self._digests[sample]

    def steps(self, samples: Sequence[int]) -> list[list[Step]]:
        """The session is closed again before another opens, since each holds a whole model."""

        def recorded(missing: Sequence[int]) -> Iterator[list[Step]]:
            feeds = {sample: self._samples[sample] for sample in missing}
            for steps in self._exact.each(self.scorer.without_metric.record, feeds):
                yield [Step(fed, list(map(self._context.store, outputs))) for fed, outputs in steps]

        new = [sample for sample in dict.fromkeys(samples) if sample not in self._steps]
        with self._exact:
            found = self._recalled("steps", new, recorded)
            self._steps.update(zip(counting("running the samples", new), found, strict=True))
        return [self._steps[sample] for sample in samples]

    def traffic(self, sample: int) -> int:
        """About how many bytes go in and out to score it."""
        [steps] = self.steps([sample])
        return len(steps) * sum(map(size_of, (*steps[0].outputs, *steps[0].feeds.values())))

    def tallies(self, trial: Trial, samples: Sequence[int]) -> Iterator[Tally]:
        """How `trial` differs on each sample, with the steps that follow."""

        def tallied(missing: Sequence[int]) -> Iterator[Tally]:
            return trial.tallies(self.scorer, dict(zip(missing, self.steps(missing), strict=True)))

        return self._scored(trial.digest, samples, tallied)

    def first_tallies(
        self, digest: bytes, samples: Sequence[int], open_trial: Callable[[], Trial]
    ) -> Iterator[Tally]:
        """The same without further steps, for a trial that is written only if it has to run."""

        def tallied(missing: Sequence[int]) -> Iterator[Tally]:
            expected = zip(missing, self.steps(missing), strict=True)
            with open_trial() as trial:
                firsts = {at: [Step(trial.samples[at], steps[0].outputs)] for at, steps in expected}
                return iter(list(trial.tallies(self.scorer, firsts)))

        return self._scored((digest, "first step"), samples, tallied)

    def failure(self, sample: int) -> Tally:
        """What counts for a trial that does not run."""
        [steps] = self.steps([sample])
        return self.scorer.tally(lambda _: [[]] * len(self.scorer.names), steps[:1])

    def _scored(
        self,
        trial: object,
        samples: Sequence[int],
        tallied: Callable[[Sequence[int]], Iterator[Tally]],
    ) -> Iterator[Tally]:
        """What a metric makes of the outputs, only its own code knows."""
        return (
            tallied(samples)
            if self.scorer.budget.metric
            else self._recalled(trial, samples, tallied)
        )

    def _recalled(
        self, what: object, samples: Sequence[int], compute: Callable[[Sequence[int]], Iterator[R]]
    ) -> Iterator[R]:
        """In turn, so that what is not asked for is not computed."""
        recall, baseline = self._context.recall, (self._exact.digest, self.scorer.measures)
        causes = {sample: (baseline, self.digest_of(sample), what) for sample in samples}
        known = dict(zip(causes, in_parallel(recall.get, causes.values()), strict=True))
        missing = [sample for sample in samples if known[sample] is None]
        fresh = None
        for sample in samples:
            if (found := known.pop(sample)) is None:
                fresh = fresh or compute(missing)
                recall.keep(causes[sample], found := next(fresh))
            yield found
