"""Comparing whole models with a reference, which runs with ONNX Runtime's optimizations off."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphopt.checking.definitions import Definition, names_of
from graphopt.checking.fragment import Fragments, Unwritable
from graphopt.checking.lab import Lab
from graphopt.checking.outcome import Comparison, Difference, Verdict
from graphopt.checking.search import Search
from graphopt.checking.traits import longest_sum, paired_seeds, random_nodes, rounding_of
from graphopt.model import walk
from graphopt.model.constants import constant_tensor
from graphopt.model.save import save
from graphopt.runtime import model_job
from graphopt.runtime.arrays import fetch
from graphopt.runtime.judging import Failure
from graphopt.runtime.model_job import ModelJob, ModelResult, Sample, renamed
from graphopt.runtime.placement import Placement, find_placement
from graphopt.runtime.probes import WELL_CONDITIONED
from graphopt.runtime.session import LoadError, Program, RunError
from graphopt.runtime.worker import WorkerError
from graphopt.shapes import Shapes

_LIGHT_WEIGHT_BYTES = 1 << 20
_LIGHT_NODES = 400
_CAPTURES, _GIVEN_CAPTURES = 6, 2


class Runnable:
    """A model as the worker can run it: from its own file wherever that is possible."""

    def __init__(self, model: ir.Model, path: Path | None, lab: Lab) -> None:
        self.model, self.path, self.lab = model, path, lab
        self.nodes = [node for graph in walk.graphs(model) for node in graph]
        self.random = list(dict.fromkeys(random_nodes(self.nodes)))
        self.stand_ins = lab.definitions.stand_ins(model.graph)

    @cached_property
    def fragments(self) -> Fragments:
        return Fragments(self.model, Shapes(self.model), self.lab)

    def program(
        self, seeds: Mapping[ir.Node, int], spelled: Mapping[ir.Node, Definition]
    ) -> tuple[Program, dict[str, str] | None]:
        """The program, and its names for the inputs if they are not the model's own."""
        if spelled:
            seeds = {node: seeds[node] for node in self.random}
            return self.fragments.whole(spelled, seeds), self.fragments.input_names()
        if self.random or self.path is None:
            path = self.lab.scratch.file(".onnx")
            self._save_seeded(seeds, path)
            return Program(str(path), random=bool(self.random)), None
        return Program(str(self.path)), None

    def _save_seeded(self, seeds: Mapping[ir.Node, int], path: Path) -> None:
        unseeded = [node for node in self.random if "seed" not in node.attributes]
        for node in unseeded:
            make = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
            node.attributes["seed"] = make("seed", seeds[node])
        try:
            save(self.model, path)
        finally:
            for node in unseeded:
                del node.attributes["seed"]


class Reference:
    """The original model, the inputs on which it runs, and its outputs on them."""

    def __init__(
        self, model: ir.Model, path: Path | None, given: Sequence[Mapping[str, Any]], lab: Lab
    ) -> None:
        self.model, self.lab = model, lab
        self.original = Runnable(model, path, lab)
        self._seeds = paired_seeds(self.original.random, [])
        values = [v for graph in walk.graphs(model) for v in graph.initializers.values()]
        values += [value for node in self.original.nodes for value in node.outputs]
        size = sum(
            t.nbytes for v in values if (t := v.const_value or constant_tensor(v)) is not None
        )
        lab.allow_time_for(size)
        self.light = size <= _LIGHT_WEIGHT_BYTES and len(self.original.nodes) <= _LIGHT_NODES
        self._backend = lab.backend(large=not self.light)
        self.samples: list[Sample] = []
        self.notes: list[str] = []
        self.obstacle = self._find_samples(given)

    def compare(self, model: ir.Model, path: Path | None, *, optimized: bool) -> Comparison:
        """Compare `model`, which is saved at `path`, and if `optimized` again as it is deployed."""
        if not self.samples:
            return Comparison(Verdict.UNCHECKED, self.lab.provider, self.obstacle)
        candidate = Runnable(model, path, self.lab)
        try:
            seeds = paired_seeds(self.original.random, candidate.random)
            program = candidate.program(seeds, candidate.stand_ins)
            result, notes = self._compare(candidate, seeds, program, optimized)
            placement = None if result.failures else self._placement(*program)
        except (WorkerError, Unwritable) as error:
            return Comparison(Verdict.UNCHECKED, self.lab.provider, str(error))
        comparison = Comparison(
            Verdict.VERIFIED,
            self.lab.provider,
            samples=len(self.samples),
            given_samples=sum(sample.kind == "given" for sample in self.samples),
            shapes=_distinct_shapes(self.samples),
            error=result.error,
            noise_floor=result.noise or None,
            definitions=names_of(self.original.stand_ins, candidate.stand_ins),
            notes=(*self.notes, *notes),
            device=self.lab.device,
            placement=placement,
        )
        return self._rejection(comparison, result.failures[0]) if result.failures else comparison

    def load_failure(self, model: ir.Model) -> str | None:
        """Why ONNX Runtime refuses `model`, if it does. No weight is read."""
        candidate = Runnable(model, None, self.lab)
        seeds = paired_seeds(self.original.random, candidate.random)
        try:
            program = candidate.fragments.whole(candidate.stand_ins, seeds)
            self.lab.call(model_job.run_each, program, self._backend, [], self.lab.arrays)
        except (RunError, Unwritable, WorkerError) as error:
            return str(error)
        return None

    def ordinary_feeds(self) -> list[Mapping[str, Any]]:
        """A few well-conditioned inputs that differ in their sizes or in the branches they take."""
        distinct: dict[str, Mapping[str, Any]] = {}
        given = [sample for sample in self.samples if sample.kind == "given"][:_GIVEN_CAPTURES]
        others = [sample for sample in self.samples if sample.kind != "given"]
        for sample in (*given, *others):
            if sample.kind in WELL_CONDITIONED or not distinct:
                distinct.setdefault(repr(list(map(_outline, sample.feeds.values()))), sample.feeds)
        return list(distinct.values())[:_CAPTURES]

    def _find_samples(self, given: Sequence[Mapping[str, Any]]) -> str:
        """Returns why there are none, if there are none."""
        search = Search(self.model, self.original.fragments.shapes, given, self._run, self.lab.seed)
        try:
            self._program, self._renames = self.original.program(
                self._seeds, self.original.stand_ins
            )
            try:
                search.find(light=self.light)
            except LoadError:
                if self.original.path is None:
                    raise
                # ONNX Runtime refuses some files that are fine, such as those with linked weights.
                self.original.path = None
                return self._find_samples(given)
            except WorkerError as error:
                if not search.samples:
                    raise
                self.notes.append(f"the search for more inputs was cut short: {error}")
            self.samples = self._repeatable(search.samples)
        except (RunError, Unwritable) as error:
            return (
                f"ONNX Runtime cannot load the original ({error}); "
                "if it has custom operators, give --custom-ops or a plugin that defines them"
            )
        except WorkerError as error:
            return f"the original does not finish ({error}); give --inputs on which it does"
        finally:
            self.lab.call(model_job.release)
        if search.refused:
            self.notes.append(f"the original fails on {search.refused} of the given samples")
        return f"no inputs were found on which the original runs ({search.obstacle}); give --inputs"

    def _run(self, kind: str, feeds: Mapping[str, Any]) -> Sample:
        stored = {name: self.lab.store(content) for name, content in feeds.items()}
        named = renamed(stored, self._renames)
        arrays = self.lab.arrays
        outputs = self.lab.call(
            model_job.try_inputs, self._program, self._backend, kind, named, arrays
        )
        return Sample(kind, stored, outputs)

    def _repeatable(self, samples: list[Sample]) -> list[Sample]:
        """Rerun a random model on its samples alone, since failed tries used up random numbers."""
        while self._program.random and samples:
            count = len(samples)
            samples = self._rerun(samples, self._program, self._renames)
            if len(samples) == count:
                break
        return samples

    def _rerun(
        self, samples: Sequence[Sample], program: Program, renames: dict[str, str] | None
    ) -> list[Sample]:
        """Those of `samples` on which `program` runs, with its outputs."""
        feeds = [renamed(sample.feeds, renames) for sample in samples]
        outputs = self.lab.call(model_job.run_each, program, self._backend, feeds, self.lab.arrays)
        pairs = zip(samples, outputs, strict=True)
        return [replace(sample, outputs=found) for sample, found in pairs if found is not None]

    def _placement(self, program: Program, renames: dict[str, str] | None) -> Placement | None:
        if self.lab.provider == "cpu":
            return None
        feeds = renamed(self.samples[0].feeds, renames)
        return self.lab.call(find_placement, program, self._backend, feeds)

    def _compare(
        self,
        candidate: Runnable,
        seeds: Mapping[ir.Node, int],
        program: tuple[Program, dict[str, str] | None],
        optimized: bool,
    ) -> tuple[ModelResult, list[str]]:
        notes = []
        result = self._judge(candidate, *program, self.samples, optimized=False)
        if result.failures and self._only_kernels_fail(candidate, seeds, result):
            if not all(failure.is_near for failure in result.failures):
                notes.append(
                    "on some made-up inputs, the whole model agrees only by its definitions"
                )
            result = replace(result, failures=())
        if optimized and not result.failures and (failures := self._deployed(candidate, program)):
            if self._deployed(self.original, (self._program, self._renames)):
                notes.append("ONNX Runtime's own optimizations change the original's results too")
            else:
                result = replace(result, failures=failures)
        return result, notes

    def _deployed(
        self, side: Runnable, program: tuple[Program, dict[str, str] | None]
    ) -> list[Failure]:
        """What goes wrong with ONNX Runtime's optimizations on, beyond its choice of kernels."""
        failures = self._judge(side, *program, self.samples, optimized=True).failures
        return [failure for failure in failures if not failure.may_be_the_kernel]

    def _only_kernels_fail(
        self, candidate: Runnable, seeds: Mapping[ir.Node, int], result: ModelResult
    ) -> bool:
        """Whether the models agree once both have definitions in place of kernels."""
        old, new = (
            self.lab.definitions.available(s.model.graph) for s in (self.original, candidate)
        )
        if not (old or new) or not all(failure.may_be_the_kernel for failure in result.failures):
            return False
        try:
            samples = self._rerun(self.samples, *self.original.program(self._seeds, old))
            result = self._judge(
                candidate, *candidate.program(seeds, new), samples, optimized=False
            )
        except (RunError, Unwritable):
            return False
        return len(samples) == len(self.samples) and not result.failures

    def _judge(
        self,
        side: Runnable,
        program: Program,
        renames: dict[str, str] | None,
        samples: Sequence[Sample],
        *,
        optimized: bool,
    ) -> ModelResult:
        names = [value.name for value in side.model.graph.outputs]
        job = ModelJob(
            candidate=program,
            candidate_names=renames,
            backend=replace(self._backend, optimized=optimized),
            samples=samples,
            outputs=[names.index(value.name) for value in self.model.graph.outputs],
            shaken=self._shaken,
            shaken_names=self.original.fragments.input_names(),
            rounding=rounding_of(self.original.nodes),
            terms=longest_sum(self.original.nodes),
        )
        return self.lab.call(model_job.compare_models, job, self.lab.arrays)

    @cached_property
    def _shaken(self) -> Program:
        return self.original.fragments.whole(self.original.stand_ins, self._seeds)

    def _rejection(self, comparison: Comparison, failure: Failure) -> Comparison:
        inputs = {name: _copied(fetch(stored)) for name, stored in failure.feeds.items()}
        if isinstance(problem := failure.problem, str):
            reason = f"it fails where the original runs: {problem}"
            difference = Difference("", None, "a result", "an error", None, failure.kind, inputs)
        else:
            output = self.model.graph.outputs[problem.output].name or ""
            reason = f"output '{output}' is {problem}"
            difference = Difference(
                output,
                problem.index,
                problem.expected,
                problem.actual,
                problem.tolerance,
                failure.kind,
                inputs,
            )
        return replace(comparison, verdict=Verdict.REJECTED, reason=reason, difference=difference)


def _outline(content: Any) -> object:
    is_switch = getattr(content, "size", 0) == 1 and content.dtype.kind != "f"
    return content.item() if is_switch else getattr(content, "shape", None)


def _copied(content: Any) -> Any:
    return content.copy() if hasattr(content, "copy") else content


def _distinct_shapes(samples: Sequence[Sample]) -> list[dict[str, list[int]]]:
    found: list[dict[str, list[int]]] = []
    for sample in samples:
        shapes = {n: list(item.shape) for n, item in sample.feeds.items() if hasattr(item, "shape")}
        if shapes not in found:
            found.append(shapes)
    return found
