"""The original model, the inputs on which it runs, and what it gives with optimizations off."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphopt.check import model_job
from graphopt.check.fragment import Unwritable
from graphopt.check.lab import Lab
from graphopt.check.model_job import Sample
from graphopt.check.probes import WELL_CONDITIONED
from graphopt.check.runnable import Runnable
from graphopt.check.search import Probe, Search
from graphopt.check.survey import surveying, worth_surveying
from graphopt.check.traits import paired_seeds
from graphopt.files import walk
from graphopt.graph.constants import constant_tensor
from graphopt.ort.arrays import Feeds, Shape, fetch, split_shapes
from graphopt.ort.session import LoadError, Program, RunError
from graphopt.ort.threads import CORES
from graphopt.ort.worker import WorkerCrash, WorkerError

_LIGHT_WEIGHT_BYTES = 1 << 20
_LIGHT_NODES = 400
_CAPTURES, _GIVEN_CAPTURES = 6, 2
# Each lane holds the inner values of a run.
_MOST_LANES = 2
_MOST_BYTES_FOR_LANES = 400 << 20


class Reference:
    """With `survey`, its runs also note the shapes that the checks of rewrites will want.

    A `light` model is cheap to run. `obstacle` says why there are no `samples`, if there are none.
    """

    def __init__(
        self,
        model: ir.Model,
        path: Path | None,
        given: Sequence[Feeds],
        lab: Lab,
        *,
        survey: bool = False,
    ) -> None:
        self.model, self.lab = model, lab
        self.original = Runnable(model, path, lab)
        self.seeds = paired_seeds(self.original.random, [])
        size = _weight_bytes(model)
        lab.allow_time_for(size)
        self.light = size <= _LIGHT_WEIGHT_BYTES and len(self.original.nodes) <= _LIGHT_NODES
        cores = 1 if self.light else CORES
        lanes = min(cores, _MOST_LANES) if size <= _MOST_BYTES_FOR_LANES else 1
        self.backend = lab.backend(threads=cores, lanes=lanes)
        self.samples: list[Sample] = []
        self.notes: list[str] = []
        self._surveyed: list[str] = []
        try:
            self.obstacle = self._find_samples(given, survey)
        except (RunError, Unwritable) as error:
            self.obstacle = (
                f"ONNX Runtime cannot load the original ({error}); "
                "if it has custom operators, give --custom-ops or a plugin that defines them"
            )
        except WorkerError as error:
            self.obstacle = (
                f"the original does not finish ({error}); give --inputs on which it does"
            )
        finally:
            lab.call(model_job.release)

    @cached_property
    def program(self) -> Program:
        return self.original.program(self.seeds)

    @cached_property
    def shaken(self) -> Program:
        """The original with its weights as inputs."""
        return self.original.fragments.whole(self.original.stand_ins, self.seeds)

    def load_failure(self, model: ir.Model) -> str | None:
        """Why ONNX Runtime refuses `model`, if it does. No weight is read."""
        candidate = Runnable(model, None, self.lab)
        seeds = paired_seeds(self.original.random, candidate.random)
        try:
            program = candidate.fragments.whole(candidate.stand_ins, seeds)
            self.lab.call(model_job.run_each, program, self.backend, [], self.lab.arrays)
        except (RunError, Unwritable, WorkerError) as error:
            return str(error)
        return None

    @cached_property
    def ordinary_samples(self) -> list[Sample]:
        """A few well-conditioned ones that differ in their sizes or in the branches they take."""
        distinct: dict[str, Sample] = {}
        given = [sample for sample in self.samples if sample.kind == "given"][:_GIVEN_CAPTURES]
        others = [sample for sample in self.samples if sample.kind != "given"]
        for sample in (*given, *others):
            if sample.kind in WELL_CONDITIONED or not distinct:
                distinct.setdefault(repr(list(map(_outline, sample.feeds.values()))), sample)
        return list(distinct.values())[:_CAPTURES]

    @cached_property
    def surveys(self) -> list[Mapping[str, Shape]]:
        """The shapes by name in each of `ordinary_samples`. Empty if they were not surveyed."""
        return [
            dict(zip(self._surveyed, split_shapes(fetch(sample.shapes)), strict=True))
            for sample in (self.ordinary_samples if self._surveyed else ())
        ]

    def rerun(self, samples: Sequence[Sample], program: Program) -> list[Sample]:
        """Those of `samples` on which `program` runs, with its outputs."""
        feeds = [sample.feeds for sample in samples]
        results = self.lab.call(model_job.run_each, program, self.backend, feeds, self.lab.arrays)
        return [
            self._sample(sample.kind, sample.feeds, outputs)
            for sample, outputs in zip(samples, results, strict=True)
            if not isinstance(outputs, str)
        ]

    def _find_samples(self, given: Sequence[Feeds], survey: bool) -> str:
        if survey and not self.original.stand_ins:
            # Should a value be no tensor after all, the checks survey the model by themselves.
            with suppress(LoadError, WorkerCrash):
                self._surveyed = [value.name or "" for value in worth_surveying(self.model.graph)]
                if self._surveyed:
                    return self._search(given, surveying(self.program, self._surveyed))
            self._surveyed = []
        try:
            return self._search(given, self.program)
        except LoadError:
            if self.original.path is None:
                raise
        # ONNX Runtime refuses some files that are fine, such as those with linked weights.
        self.original.path = None
        del self.program
        return self._find_samples(given, survey)

    def _search(self, given: Sequence[Feeds], program: Program) -> str:
        lab = self.lab
        history: list[Sample | str] = []

        def run(probes: Sequence[Probe]) -> list[Sample | str]:
            tries = [(kind, {n: lab.store(x) for n, x in feeds.items()}) for kind, feeds in probes]
            history.append("a call that may fail as a whole")
            results = lab.call(model_job.try_inputs, program, self.backend, tries, lab.arrays)
            history[-1:] = [
                outputs if isinstance(outputs, str) else self._sample(*probe, outputs)
                for probe, outputs in zip(tries, results, strict=True)
            ]
            return history[-len(tries) :]

        search = Search(self.model, self.original.fragments.shapes, given, run, lab.seed)
        try:
            search.find(light=self.light)
        except WorkerError as error:
            if not search.has_footing:
                raise
            self.notes.append(f"the search for more inputs was cut short: {error}")
        self.samples = search.samples
        if program.random and list(map(id, history)) != list(map(id, self.samples)):
            self._bring_into_step(program)
        if search.refused:
            self.notes.append(f"the original fails on {search.refused} of the given samples")
        return f"no inputs were found on which the original runs ({search.obstacle}); give --inputs"

    def _bring_into_step(self, program: Program) -> None:
        """Tries that failed have used up random numbers, which later comparisons will not."""
        count = 0
        while count != len(self.samples):
            count, self.samples = len(self.samples), self.rerun(self.samples, program)

    def _sample(self, kind: str, feeds: Feeds, outputs: Sequence[Any]) -> Sample:
        count = len(self.model.graph.outputs)
        return Sample(kind, feeds, outputs[:count], *outputs[count:])


def _weight_bytes(model: ir.Model) -> int:
    values = dict.fromkeys(value for graph in walk.graphs(model) for value in walk.values(graph))
    tensors = (value.const_value or constant_tensor(value) for value in values)
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def _outline(content: Any) -> object:
    is_switch = getattr(content, "size", 0) == 1 and content.dtype.kind != "f"
    return content.item() if is_switch else getattr(content, "shape", None)
