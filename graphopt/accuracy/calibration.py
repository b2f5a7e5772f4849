"""What a lossy rule has to work with: trials on samples, and the budget to hold them to."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import onnx_ir as ir

from graphopt.accuracy.metrics import Accuracy, LayerChoice
from graphopt.accuracy.scoring import HOPELESS, Score, Scorer, Step
from graphopt.accuracy.split import Split
from graphopt.accuracy.trial import SampleError, Trial, open_trial
from graphopt.base.errors import CheckError
from graphopt.base.types import Array
from graphopt.check.execute.context import Context
from graphopt.check.inputs.captures import Captures
from graphopt.graph.editor import Editor
from graphopt.ort.arrays import fetch, size_of

_JUDGED_FITTING_SAMPLES, _JUDGED_FITTING_BYTES = 16, 64 << 20
# Rewrites that follow may move a few roundings, so a search stays 0.2 dB inside the budget. A
# divergence varies much from text to text, and gets more room for that.
_MARGIN, _KL_SHARE = 0.955, 0.88


class Calibration:
    """What a lossy rule has to work with: `rw.calibration`.

    min_sqnr: the budget, in dB, of the float outputs that have none of their own.
    fitting, held_out: the numbers of the samples. Nothing may be fitted to held-out ones.
    is_synthetic: the user gave no samples, so these say little about real inputs.
    share: how much of the budget the pass that is running may leave used.
    choices, notes, problems: what the report will say. Rules append to them.
    """

    def __init__(self, editor: Editor, context: Context, split: Split, scorer: Scorer) -> None:
        self.min_sqnr = scorer.budget.default_sqnr
        self.fitting, self.held_out = split.fitting, split.held_out
        self.is_synthetic = split.source == "synthetic"
        self.share = 1.0
        self.choices: list[LayerChoice] = []
        self.notes: list[str] = []
        self.problems: list[str] = []
        self._editor, self._context, self._samples, self._scorer = (
            editor,
            context,
            split.samples,
            scorer,
        )
        self._outputs = editor.model.graph.outputs
        self._closest: tuple[float, str] = math.inf, ""
        with self.trial(list(self._outputs)) as trial:
            self._exact = {at: self._recorded(trial, at) for at in self.held_out}
            size = sum(map(size_of, self._exact[self.held_out[0]][0].outputs))
            count = min(_JUDGED_FITTING_SAMPLES, _JUDGED_FITTING_BYTES // max(size, 1))
            self._exact |= {at: self._recorded(trial, at) for at in self.fitting[::-1][:count]}

    def trial(
        self,
        values: Sequence[ir.Value],
        replace: Mapping[ir.Value, ir.Value] | None = None,
        free: Sequence[ir.Value] = (),
    ) -> Trial:
        """Open a session that computes `values`, of the main graph or drafted on it.

        replace: values, and the outputs of drafted nodes that stand in for them in this trial.
        free: drafted constants that `Trial.run` may give other data of the same rank, or for a
            scalar of any.
        """
        return open_trial(self._editor, self._context, self._samples, values, replace or {}, free)

    def observe(self, graph: ir.Graph, values: Sequence[ir.Value]) -> Iterator[list[Any]]:
        """Values of `graph`, or drafted on it, in each fitting sample that reaches it.

        Those of a loop's body are from its first round.
        """
        if graph is self._editor.model.graph:
            with self.trial(values) as trial:
                yield from map(trial.run, self.fitting)
            return
        for sample in self.fitting:
            captures = Captures(self._editor, self._context, [self._samples[sample]])
            if captures.reaches(graph, 0) and (found := captures.values(values, 0)):
                yield list(map(fetch, found))

    def used(self, replace: Mapping[ir.Value, ir.Value]) -> float:
        """The share of the budget that the model would use, with a margin. Up to 1 will do.

        The held-out samples decide in the end. They are few, so the others must agree.
        """
        held_out, pooled = Score(self._scorer), Score(self._scorer)
        with self.trial(list(self._outputs), replace) as trial:
            for sample, steps in self._exact.items():
                scores = [pooled, held_out] if sample in self.held_out else [pooled]
                try:
                    self._scorer.replay(partial(trial.run_on, sample=sample), steps, *scores)
                except SampleError:
                    return HOPELESS
        strain = float(max(each.strains(_KL_SHARE).max() for each in (held_out, pooled)))
        if replace and strain < self._closest[0]:
            self._closest = strain, _figure(held_out.accuracy("", 0))
        return strain / (self.share * _MARGIN)

    def out_of_reach(self, form: str) -> CheckError:
        """The error for a form that could not change anything within the budget."""
        figure = self._closest[1] or "no usable result"
        return CheckError(
            f"{form} cannot gain anything within the budget: the best that it reached is "
            f"{figure}, so no model was written; loosen the budget, or leave out --{form}"
        )

    @contextmanager
    def scoring(
        self,
        replace: Mapping[ir.Value, ir.Value],
        free: Sequence[ir.Value],
        samples: Sequence[int],
    ) -> Iterator[Callable[[Mapping[ir.Value, Array]], Score]]:
        """Yields a function that scores other data for the `free` constants against their own."""
        with self.trial(list(self._outputs), replace, free) as trial:
            recorded = {sample: self._recorded(trial, sample) for sample in samples}

            def score_with(data: Mapping[ir.Value, Array]) -> Score:
                score = Score(self._scorer)
                for sample, steps in recorded.items():
                    run = partial(trial.run_on, sample=sample, free=data)
                    try:
                        self._scorer.replay(run, steps, score)
                    except SampleError:
                        score.add(
                            list(map(fetch, steps[0].outputs)), [[]] * len(self._outputs), False
                        )
                return score

            yield score_with

    def _recorded(self, trial: Trial, sample: int) -> list[Step]:
        steps = self._scorer.record(partial(trial.run_on, sample=sample), self._samples[sample])
        return [Step(step.feeds, list(map(self._context.store, step.outputs))) for step in steps]


def _figure(accuracy: Accuracy) -> str:
    divergences = [output.kl for output in accuracy.outputs if output.kl is not None]
    figures = [f"{accuracy.worst.sqnr:.1f} dB"] if accuracy.worst else []
    figures += [f"{max(divergences):.3g} nats"] if divergences else []
    figures += [f"{accuracy.metric:.3g} by the metric"] if accuracy.metric is not None else []
    return " and ".join(figures)
