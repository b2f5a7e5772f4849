"""What trials are scored against. A score that an earlier run found costs no run of either side."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import onnx_ir as ir

from graphopt.accuracy.scoring import Score, Scorer, Step, Tally
from graphopt.accuracy.trial import SampleError, Trial
from graphopt.base.progress import counting
from graphopt.base.types import Array
from graphopt.check.execute.context import Context
from graphopt.ort.arrays import Feeds, fetch, size_of


class Baseline:
    """The steps of the `exact` trial on each sample, recorded when they are first needed.

    With `most_steps`, a decoder's further ones are not scored.
    """

    def __init__(
        self,
        exact: Trial,
        samples: Sequence[Feeds],
        scorer: Scorer,
        context: Context,
        most_steps: int | None = None,
    ) -> None:
        self._most_steps = most_steps
        self._exact, self._samples, self._scorer, self._context = exact, samples, scorer, context
        self._steps: dict[int, list[Step]] = {}
        self._digests: dict[int, bytes] = {}

    def digest_of(self, sample: int) -> bytes:
        if sample not in self._digests:
            self._digests[sample] = self._context.recall.digest(dict(self._samples[sample]))
        return self._digests[sample]

    def traffic(self, sample: int) -> tuple[int, int]:
        """The bytes of its outputs, and of all that goes in and out to score it."""

        def counted() -> tuple[int, int]:
            self._record([sample])
            [first, *_] = steps = self._steps[sample]
            size = sum(map(size_of, first.outputs))
            return size, len(steps) * (size + sum(map(size_of, first.feeds.values())))

        return self._context.recall(self._causes(sample), counted)

    def tallies(
        self,
        trial: Trial,
        samples: Sequence[int],
        free: Mapping[ir.Value, Array] | None = None,
        stage: str = "",
    ) -> dict[int, Tally]:
        """How `trial` differs on each sample. With `free` data, a failure is a difference."""
        recall, is_pure = self._context.recall, self._scorer.budget.metric is None
        given = trial.digest, trial.named(free or {})
        causes = {sample: (*self._causes(sample), given) for sample in samples}
        found = {sample: recall.get(each) if is_pure else None for sample, each in causes.items()}
        missing = [sample for sample, tally in found.items() if tally is None]
        self._record(missing, trial)
        for sample in counting(stage, missing) if stage else missing:
            steps, score = self._steps[sample], Score(self._scorer)
            try:
                self._scorer.replay(partial(trial.run_on, sample=sample, free=free), steps, score)
            except SampleError:
                if free is None:
                    raise
                score.add(list(map(fetch, steps[0].outputs)), [[]] * len(self._scorer.names), False)
            found[sample] = score.tally
            if is_pure:
                recall.keep(causes[sample], score.tally)
        return found  # type: ignore[return-value]

    def _causes(self, sample: int) -> tuple[object, ...]:
        return self._exact.digest, self._scorer.measures, self._most_steps, self.digest_of(sample)

    def _record(self, samples: Sequence[int], beside: Trial | None = None) -> None:
        """The session is closed again before another opens, since each holds a whole model."""
        with nullcontext() if beside is self._exact else self._exact:
            for sample in (each for each in samples if each not in self._steps):
                run = partial(self._exact.run_on, sample=sample)
                self._steps[sample] = [
                    Step(step.feeds, list(map(self._context.store, step.outputs)))
                    for step in self._scorer.record(run, self._samples[sample])[: self._most_steps]
                ]
