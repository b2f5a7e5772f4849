"""One budget for the next token, shared out among the models that generate it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphopt.accuracy.budget import Budget
from graphopt.accuracy.generation import divergence_at
from graphopt.accuracy.metrics import SQNR_LIMIT, Accuracy, OutputAccuracy
from graphopt.accuracy.scoring import HOPELESS, Score, Scorer
from graphopt.base.options import Metric, Options, by_glob
from graphopt.base.spelling import matches
from graphopt.base.types import Array
from graphopt.folder.generating import LOGITS, Generating, Recording
from graphopt.ort.arrays import Stored, fetch
from graphopt.ort.generation import Generator

_LIMITS = ("min_sqnr", "max_kl", "min_agreement")
# Logits share a large offset, so that a fine SQNR alone can hide that half of the tokens change.
_DEFAULT_AGREEMENT = 0.9
# Other texts will differ from those at hand.
_AIM = 0.85


def next_token_budget(options: Options) -> Budget:
    own: dict[str, Any] = {
        kind: {
            glob: n for glob, n in by_glob(getattr(options, kind)).items() if matches(LOGITS, glob)
        }
        for kind in _LIMITS
    }
    if not (any(own.values()) or options.metric):
        own |= {"min_sqnr": options.default_sqnr, "min_agreement": _DEFAULT_AGREEMENT}
    return Budget.of(replace(options, **own), [LOGITS])


def other_limits(options: Options) -> dict[str, Any]:
    """Those that single out other outputs, and so stay with their model."""
    limits = {kind: by_glob(getattr(options, kind)) for kind in _LIMITS}
    return {
        kind: {glob: n for glob, n in given.items() if not matches(LOGITS, glob)}
        for kind, given in limits.items()
    }


def without_shared_limits(options: Options) -> Options:
    own = other_limits(options)
    own["min_sqnr"] = {"*": -SQNR_LIMIT, **own["min_sqnr"]}
    return replace(options, **own, metric=None, max_metric=None)


def overshoot(accuracy: Accuracy) -> float:
    """By what factor the errors are too large. Changed choices grow with their square root."""
    [row], factors = accuracy.outputs, [1.0]
    if row.sqnr is not None and row.min_sqnr is not None:
        factors.append(10 ** ((row.min_sqnr - row.sqnr) / 10))
    if row.kl is not None and row.max_kl:
        factors.append(row.kl / row.max_kl)
    if row.agreement is not None and row.min_agreement is not None:
        factors.append(((1 - row.agreement) / max(1 - row.min_agreement, 1e-3)) ** 2)
    if accuracy.metric is not None and accuracy.max_metric:
        factors.append(accuracy.metric / accuracy.max_metric)
    return max(factors)


class Shares:
    """The budget in measures that add up, so that each model can be given a part."""

    def __init__(self, budget: Budget, recordings: Sequence[Recording]) -> None:
        limits = budget.applied(OutputAccuracy(LOGITS, 0, 0, 0), beside_floats=True)
        divergences = [limits.max_kl] if limits.max_kl else []
        if limits.min_agreement is not None:
            logits = np.concatenate([each.generated.logits for each in recordings])
            divergences.append(divergence_at(_AIM * (1 - limits.min_agreement), logits))
        sqnr = {} if limits.min_sqnr is None else {LOGITS: limits.min_sqnr}
        kl = {LOGITS: min(divergences)} if divergences else {}
        self._budget = replace(budget, min_sqnr=sqnr, max_kl=kl, min_agreement={})
        self._recordings = recordings

    def for_decoder(self, options: Options, share: float) -> Options:
        budget, own = self._budget, other_limits(options)
        own["min_sqnr"] |= {k: n - 10 * math.log10(share) for k, n in budget.min_sqnr.items()}
        own["max_kl"] |= {k: n * share for k, n in budget.max_kl.items()}
        return replace(options, **own, max_metric=budget.max_metric and budget.max_metric * share)

    def for_encoder(
        self, options: Options, share: float, generating: Generating, generator: Generator
    ) -> Options:
        """Its states mean nothing by themselves, so it is judged by the original decoder."""
        metric = self._through(generating, generator)
        return replace(options, **other_limits(options), metric=metric, max_metric=share)

    def _through(self, generating: Generating, generator: Generator) -> Metric:
        context, exact = generating.context, dict[int, Stored]()

        def logits(states: Array, recording: Recording) -> Array:
            given = states, recording.states[1], *recording.opening
            return context.call(generator.predictions, *given)[:, None]

        def share_of_the_budget(expected: dict[str, Any], actual: dict[str, Any]) -> float:
            old, new = (next(iter(side.values())) for side in (expected, actual))
            if np.shape(new) != old.shape:
                return HOPELESS
            recording = min(self._recordings, key=lambda each: _distance(each.states[0], old))
            if id(recording) not in exact:
                exact[id(recording)] = context.store(logits(old, recording))
            score = Score(Scorer(self._budget, [LOGITS], None))
            score.add([fetch(exact[id(recording)])], [logits(new, recording)], False)
            return float(score.shares().max())

        return share_of_the_budget


def _distance(states: Array, others: Array) -> float:
    """A metric is not told its sample. The first position, never padding, gives it away."""
    is_alike = states.shape == others.shape
    return float(np.abs(states[:, 0] - others[:, 0]).max()) if is_alike else math.inf
