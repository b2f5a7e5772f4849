"""What a lossy rule has to work with: trials on samples, and the budget to hold them to."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from graphopt.accuracy.baseline import Baseline
from graphopt.accuracy.branches import computing_bodies, idle_bodies
from graphopt.accuracy.metrics import LayerChoice
from graphopt.accuracy.runs import SampleError
from graphopt.accuracy.scoring import HOPELESS, Score, Tally
from graphopt.accuracy.split import Split
from graphopt.accuracy.trial import Trial
from graphopt.accuracy.trials import Trials
from graphopt.base.errors import CheckError
from graphopt.base.progress import counting
from graphopt.base.types import Array
from graphopt.check.claim import Side, declared_type
from graphopt.check.compare.reference import Reference
from graphopt.check.execute import programs
from graphopt.check.execute.recall import code_of
from graphopt.check.execute.writer import Writer
from graphopt.check.inputs.captures import Captures
from graphopt.files import walk
from graphopt.files.tensors import tensor_of
from graphopt.graph.builder import Builder
from graphopt.graph.change import is_draft
from graphopt.graph.dataflow import upstream
from graphopt.graph.editor import Editor
from graphopt.ort.arrays import fetch

R = TypeVar("R")

_JUDGED_FITTING_SAMPLES, _JUDGED_FITTING_BYTES = 16, 48 << 20
# Rewrites that follow may move a few roundings, so a search stays 0.2 dB inside the budget. A
# divergence varies much from text to text, and gets more room for that.
_MARGIN, _KL_SHARE = 0.955, 0.88
_SHARE_AFTER_A_MISS = 0.9
# A trial ends once its samples so far would use this much of the budget with all others exact.
_CLEAR_MISS = 2.0
_LONG_PROMPT = 32


class _Content(NamedTuple):
    """The model and the fitting samples, and the place of each node and value, without names."""

    digest: bytes
    places: Mapping[Any, str]


class Calibration:
    """What a lossy rule has to work with: `rw.calibration`.

    min_sqnr: the budget, in dB, of the float outputs that have none of their own.
    fitting, held_out: the numbers of the samples. Nothing may be fitted to held-out ones.
    is_synthetic: the user gave no samples, so these say little about real inputs.
    weights_only: they say nothing about the range of an input, so no arithmetic may be converted.
    traffic: about how many bytes go in and out to score one sample, with a decoder's later steps.
    share: how much of the budget the pass that is running may leave used.
    split, caution: the samples, and the part of the budget that searches use, as misses left them.
    choices, notes, problems: what the report will say. Rules append to them.
    """

    def __init__(
        self,
        editor: Editor,
        reference: Reference,
        original: Baseline,
        split: Split,
        caution: float = 1.0,
    ) -> None:
        context, scorer = reference.context, original.scorer
        self.min_sqnr, self.fitting = scorer.budget.default_sqnr, split.fitting
        self.is_synthetic = split.source == "synthetic"
        self.weights_only, self.require_ranges = bool(split.unknown_ranges), split.require_ranges
        self.split, self.share, self.caution = split, 1.0, caution
        self.choices: list[LayerChoice] = []
        self.notes: list[str] = []
        self.problems: list[str] = []
        self._editor, self._context, self._scorer = editor, context, scorer
        self._samples, self._outputs = split.samples, editor.model.graph.outputs
        self._closest: tuple[float, str] = math.inf, ""
        self._trials = Trials(editor, context, self._samples, reference.side.seeds)
        self._tried = 0
        self._content = lru_cache(1)(self._read_content)
        # Choices are held to the original, as the result will be. The errors of single layers add
        # up, so those must be free of the rounding of the exact rewrites.
        self._original = original
        exact = self._trials.whole(list(self._outputs), {}, is_brief=True)
        self._exact = Baseline(exact, self._samples, scorer, context)
        original.steps([*split.held_out, *split.unseen])  # In one session.
        self.traffic = original.traffic(split.held_out[0])
        count = min(_JUDGED_FITTING_SAMPLES, _JUDGED_FITTING_BYTES // max(self.traffic, 1))
        self._judged = self.fitting[::-1][:count]

    @property
    def held_out(self) -> Sequence[int]:
        return self.split.held_out

    def reaches(self, node: ir.Node) -> bool:
        """Whether a sample runs `node`. The budget says nothing about one that none runs."""
        return node.graph not in self._idle

    @cached_property
    def _idle(self) -> list[ir.Graph]:
        return idle_bodies(self._editor, self._context, [self._samples[at] for at in self.fitting])

    def trial(
        self,
        values: Sequence[ir.Value],
        replace: Mapping[ir.Value, ir.Value] | None = None,
    ) -> Trial:
        """Open a session that computes `values`, of the main graph or drafted on it.

        replace: values, and the outputs of drafted nodes that stand in for them in this trial.
        """
        return self._trials.whole(values, replace or {})

    def observe(self, graph: ir.Graph, values: Sequence[ir.Value]) -> Iterator[list[Any]]:
        """Values of `graph`, or drafted on it, in each fitting sample that reaches it.

        Those of a loop's body are from its first round.
        """
        if graph is self._editor.model.graph:
            part = self._trials.from_the_first_of(values, self.fitting)
            with part or self.trial(values) as trial:
                yield from map(trial.run, counting("observing the layers", self.fitting))
            return
        for sample in self.fitting:
            captures = Captures(self._editor, self._context, [self._samples[sample]])
            if captures.reaches(graph, 0) and (found := captures.values(values, 0)):
                yield list(map(fetch, found))

    def spilled(self, array: Array) -> ir.TensorProtocol:
        """`array` as a tensor that takes no memory. `rw.value` makes a constant of it."""
        return self._context.spilled(tensor_of(array))

    def remembered(self, function: Callable[..., R], *args: object) -> R:
        """`function(*args)`, or what an earlier run got from it. The result holds no node or value.

        Given the rewriter, it may read the model and observe samples. All else that decides its
        result has to be among `args`.
        """

        def stand_in(item: object) -> object:
            if isinstance(item, Builder):
                return self._content(self._trials.edits).digest
            if isinstance(item, ir.Node | ir.Value):
                return self._content(self._trials.edits).places[item]
            return None

        given = self._context.recall.digest(args, stand_in)
        causes = code_of(function.__module__), function.__qualname__, given
        return self._context.recall(causes, partial(function, *args))

    def _read_content(self, _: int) -> _Content:
        model, nodes = self._editor.model, walk.all_nodes(self._editor.model)
        places = {part: str(at) for at, part in enumerate([*nodes, *walk.all_values(model)])}
        wiring = [[places.get(v or node) for v in (*node.inputs, *node.outputs)] for node in nodes]
        program = programs.plain(Side.whole(model, self._editor.shapes), self._context)
        samples = list(map(self._original.digest_of, self.fitting))
        return _Content(self._context.recall.digest((program, wiring, samples)), places)

    def _digest_with(self, replace: Mapping[ir.Value, ir.Value]) -> bytes:
        """Of the model after a few replacements, without writing all of it."""
        if not self._context.recall.is_on:
            return b""
        model, shapes, content = (
            self._editor.model,
            self._editor.shapes,
            self._content(self._trials.edits),
        )
        nodes, leaves = upstream(replace.values(), is_draft)
        inputs = {content.places[each]: each for each in leaves if each in content.places}
        side = Side(
            model,
            shapes,
            inputs,
            list(map(declared_type, inputs.values())),
            nodes,
            [*replace.values()],
        )
        drafts = Writer(side, self._context).program()
        return self._context.recall.digest(
            (content.digest, drafts, [*map(content.places.get, replace)])
        )

    def used(self, replace: Mapping[ir.Value, ir.Value]) -> float:
        """The share of the budget that the model would use, with a margin. Up to 1 will do.

        The held-out samples decide in the end. They are few, so the others must agree.
        """
        if not (replace or self._trials.edits):
            return 0.0
        try:
            scores = self._scores(replace, self.held_out, self._judged)
        except SampleError:
            return HOPELESS
        used = self._share_of(scores)
        if replace and used < self._closest[0]:
            self._closest = used, scores[0].accuracy("", 0).figures
        return used

    def confirms(self, replace: Mapping[ir.Value, ir.Value]) -> bool:
        """Whether the final figure would hold. If not, the next search has more to go by.

        Finding that out here spares the fitting and measuring that a miss of the file would take.
        """
        if (wiser := self.split.after_miss()) is None:
            return True
        with suppress(SampleError):
            if self._scores(replace, self.split.unseen)[0].shares().max() <= 1:
                return True
        self.split, self.caution = wiser, self.caution * _SHARE_AFTER_A_MISS
        self._closest = math.inf, ""
        return False

    def _scores(
        self, replace: Mapping[ir.Value, ir.Value], first: Sequence[int], more: Sequence[int] = ()
    ) -> list[Score]:
        """That of the `first` samples, and unless they miss the budget, that with `more`."""
        self._tried += 1
        tallies, scores = list[Tally](), list[Score]()
        with self.trial(list(self._outputs), replace) as trial:
            for part in (first, [at for at in more if at not in first]):
                count = len(tallies) + len(part)
                found = self._original.tallies(trial, part)
                for _, tally in zip(counting(f"trial {self._tried}", part), found, strict=True):
                    tallies.append(tally)
                    score = Score(self._scorer, tallies)
                    if self._share_of([score]) * len(tallies) / count > _CLEAR_MISS:
                        return [*scores, score]
                scores.append(Score(self._scorer, tallies))
                if self._share_of(scores) > 1:
                    break
        return scores

    def _share_of(self, scores: Sequence[Score]) -> float:
        used = max(score.shares(_KL_SHARE).max() for score in scores)
        return float(used / (self.share * self.caution * _MARGIN))

    def out_of_reach(self, form: str) -> CheckError:
        """The error for a form that could not change anything within the budget."""
        figure = self._closest[1] or "no usable result"
        return CheckError(
            f"{form} cannot gain anything within the budget: the best that it reached is "
            f"{figure}, so no model was written; loosen the budget, or do without {form}"
        )

    def score(self, replace: Mapping[ir.Value, ir.Value], samples: Sequence[int]) -> Score:
        """For a few replacements, and so quicker than `used`. A failure is the worst score."""
        whole = partial(self._trials.whole, list(self._outputs), replace, is_brief=True)

        def quickest() -> Trial:
            return self._trials.following(replace, samples) or whole()

        try:
            if any(map(self._needs_later_steps, samples)):
                with whole() as trial:
                    return Score(self._scorer, self._exact.tallies(trial, samples))
            return Score(
                self._scorer,
                self._exact.first_tallies(self._digest_with(replace), samples, quickest),
            )
        except SampleError:
            return Score(self._scorer, [self._exact.failure(samples[0])])

    def _needs_later_steps(self, sample: int) -> bool:
        """They would add little to a long prompt, and each reads all the weights again."""
        decoder = self._scorer.decoder
        if decoder is None or decoder.ids is None:
            return False
        is_short = math.prod(self._samples[sample][decoder.ids].shape) < _LONG_PROMPT
        return is_short or bool(computing_bodies(self._editor.model))
