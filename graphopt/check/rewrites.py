"""Checking one rewrite."""

from collections.abc import Sequence
from dataclasses import replace

import onnx
import onnx_ir as ir

from graphopt.check.captures import Captures, type_of
from graphopt.check.cases import symbolic_layouts
from graphopt.check.definitions import names_of
from graphopt.check.digest import digest
from graphopt.check.domains import domain_of
from graphopt.check.fragment import (
    Fragment,
    Fragments,
    Unwritable,
    has_basic_kernels,
    input_name,
    is_plain,
    tensor_type,
)
from graphopt.check.judging import Failure
from graphopt.check.outcome import Outcome, Verdict
from graphopt.check.reference import Reference
from graphopt.check.region import Region, Regions
from graphopt.check.region_job import RegionJob, RegionResult, Slot, check_region
from graphopt.check.region_sizes import Case
from graphopt.check.reproducer import Reproducers
from graphopt.check.traits import is_local, longest_sum, paired_seeds, random_nodes, rounding_of
from graphopt.graph.change import Change
from graphopt.graph.dataflow import nested
from graphopt.graph.editor import Editor
from graphopt.ort.threads import CORES
from graphopt.ort.worker import WorkerError

_INACCURATE = "on extreme inputs, {} is less accurate than its definition"
_SHAPED_BY_DATA = frozenset({"Compress", "Loop", "If", "NonMaxSuppression", "NonZero", "Unique"})


class RewriteChecker:
    """Checks changes to one editor's model, which starts out as a copy of the `reference`."""

    def __init__(self, editor: Editor, reference: Reference, reproducers: Reproducers) -> None:
        self._shapes, self._lab = editor.shapes, reference.lab
        self._fragments = Fragments(editor.model, editor.shapes, reference.lab)
        feeds = [sample.feeds for sample in reference.ordinary_samples]
        self._captures = Captures(self._fragments, editor.order, feeds, reference.surveys)
        self._regions = Regions()
        # All runs give shapes. Values take a run of their own, so a heavy model gives them once.
        self._valued_runs = len(feeds) if reference.light else 1
        self._reproducers = reproducers
        self._results: dict[bytes, RegionResult] = {}
        editor.on_replace.append(self._captures.replaced)

    def check(self, change: Change, title: str) -> Outcome:
        if not change.replace:
            return Outcome(Verdict.VERIFIED, "nothing uses what it removes")
        try:
            return self._check(change, self._regions.of(change), title)
        except (Unwritable, WorkerError) as error:
            return Outcome(Verdict.UNCHECKED, str(error))

    def _check(self, change: Change, region: Region, title: str) -> Outcome:
        runs = [run for run in self._captures.runs if self._captures.reaches(change.graph, run)]
        types, slots = self._interface(region, runs)
        real = self._real_cases(region, slots, runs)
        pinned = any(slot.domain is None or slot.domain.is_size for slot in slots)
        drawable = all(slot.domain is not None for slot in slots) and not (pinned and real)
        layouts = symbolic_layouts(region, self._shapes, only_source=not real) if drawable else []
        layouts = [shapes for shapes in layouts if all(c.shapes != shapes for c in real.values())]

        inner = [] if pinned else self._inner_tensors(change)
        old, new = self._sides(change, region, types, inner)
        job = RegionJob(
            self._fragments.program(old),
            self._fragments.program(new),
            len(region.old_outputs),
            slots,
            [*real.values(), *map(Case, layouts)],
            rounding_of(region.old_nodes),
            longest_sum(region.old_nodes),
            self._lab.backend(lanes=CORES),
            self._lab.seed,
            wants_shapes=bool(inner),
            is_local=is_local([*region.old_nodes, *region.new_nodes]),
        )
        if (key := digest(job)) not in self._results:
            self._results[key] = self._run(job, region, (old, new), list(real))
        result = self._results[key]
        for at, run in enumerate(real):
            if real[run].values is None and at in result.inner_shapes:
                self._captures.learn_shapes(inner, run, result.inner_shapes[at])

        definitions = names_of(dict(old.spelled), dict(new.spelled))
        if result.failure is not None and change.tentative:
            return Outcome(Verdict.REJECTED)
        if result.failure is not None:
            return self._rejection(title, result.failure, old, new, region)
        if not result.probes:
            return Outcome(Verdict.UNCHECKED, f"the old nodes do not run: {result.obstacle}")
        defined = names_of(self._lab.definitions.available([*old.nodes, *new.nodes]))
        return Outcome(
            Verdict.VERIFIED,
            probes=result.probes,
            error=result.error,
            definitions=defined if result.used_definitions else definitions,
            warning=_INACCURATE.format(", ".join(defined)) if result.is_inaccurate else "",
        )

    def _run(
        self, job: RegionJob, region: Region, sides: tuple[Fragment, Fragment], runs: list[int]
    ) -> RegionResult:
        """Add the captured values and, only if it is needed, both sides by their definitions."""
        cases = list(job.cases)
        data = [value for value in region.inputs if value not in region.shape_only]
        for at, run in enumerate(runs[: self._valued_runs] if data else ()):
            if cases[at].values is None and (found := self._captures.values(data, run)):
                captured = dict(zip(data, found, strict=True))
                values = [captured.get(value) for value in region.inputs]
                pairs = zip(values, cases[at].shapes, strict=True)
                if all(item is None or item.shape == shape for item, shape in pairs):
                    cases[at] = Case(cases[at].shapes, values)
        job = replace(job, cases=cases)
        result = self._lab.call(check_region, job)
        if result.failure is None or not result.failure.may_be_the_kernel:
            return result
        available = self._lab.definitions.available
        if all(available(side.nodes) == side.spelled for side in sides):
            return result
        try:
            old, new = (
                self._fragments.program(replace(side, spelled=available(side.nodes), measured=()))
                for side in sides
            )
        except Unwritable:
            return result
        return self._lab.call(check_region, replace(job, defined=(old, new)))

    def _interface(
        self, region: Region, runs: Sequence[int]
    ) -> tuple[dict[ir.Value, onnx.TypeProto], list[Slot]]:
        members = set(nested([*region.old_nodes, *region.new_nodes]))
        types, slots = {}, []
        for at, value in enumerate(region.inputs):
            types[value] = self._type(value, region, runs)
            dtype = ir.DataType(types[value].tensor_type.elem_type)
            drawable = dtype is ir.DataType.STRING or (bool(dtype) and is_plain(dtype))
            domain = (
                domain_of(value, dtype, self._shapes, members.__contains__) if drawable else None
            )
            slots.append(Slot(input_name(at), domain, value in region.shape_only))
        return types, slots

    def _type(self, value: ir.Value, region: Region, runs: Sequence[int]) -> onnx.TypeProto:
        if (dtype := self._shapes.dtype(value)) is not None:
            return tensor_type(dtype)
        for run in runs:
            if found := self._captures.values([value], run):
                return type_of(value, found[0])
        # After an unknown operator: take the type of the weights that it meets.
        operands = (
            v for node in region.old_nodes if value in node.inputs for v in node.inputs if v
        )
        dtypes = [dtype for v in operands if (dtype := self._shapes.dtype(v)) is not None]
        return tensor_type(next((d for d in dtypes if d.is_floating_point()), ir.DataType.FLOAT))

    def _real_cases(
        self, region: Region, slots: Sequence[Slot], runs: Sequence[int]
    ) -> dict[int, Case]:
        pinned = any(slot.domain is None or slot.domain.is_size for slot in slots)
        cases = {}
        for run in runs:
            if not pinned and (shapes := self._captures.shapes(region.inputs, run)) is not None:
                cases[run] = Case(shapes)
            elif (values := self._captures.values(region.inputs, run)) is not None:
                cases[run] = Case(tuple(getattr(item, "shape", ()) for item in values), values)
        return cases

    def _inner_tensors(self, change: Change) -> list[ir.Value]:
        """New values whose shapes later checks will want, and that a probe can tell."""
        if any(node.op_type in _SHAPED_BY_DATA for node in change.added):
            return []
        values = (value for node in change.added for value in node.outputs if value.name != "")
        heirs = {new for old, new in change.replace.items() if self._captures.has_shapes(old)}
        return [v for v in values if v not in heirs and has_basic_kernels(self._shapes.dtype(v))]

    def _sides(
        self,
        change: Change,
        region: Region,
        types: dict[ir.Value, onnx.TypeProto],
        inner: list[ir.Value],
    ) -> tuple[Fragment, Fragment]:
        old_random, new_random = random_nodes(region.old_nodes), random_nodes(region.new_nodes)
        # A random node that is in the graph already is a draw of its own, and nobody's counterpart.
        drafted = set(nested(change.added))
        existing = dict.fromkeys([*old_random, *(n for n in new_random if n not in drafted)])
        seeds = paired_seeds(list(existing), new_random)
        stand_ins = self._lab.definitions.stand_ins
        old_outputs = [*region.old_outputs, *region.witnesses]
        return (
            Fragment(types, region.old_nodes, old_outputs, (), stand_ins(region.old_nodes), seeds),
            Fragment(
                types,
                region.new_nodes,
                region.new_outputs,
                inner,
                stand_ins(region.new_nodes),
                seeds,
            ),
        )

    def _rejection(
        self, title: str, failure: Failure, old: Fragment, new: Fragment, region: Region
    ) -> Outcome:
        if isinstance(problem := failure.problem, str):
            reason = f"the new nodes fail: {problem}"
        else:
            value = region.old_outputs[problem.output % len(region.old_outputs)]
            reason = f"'{value.name}' is {problem} on {failure.kind} inputs"
        before = self._fragments.standalone(replace(old, outputs=region.old_outputs), failure.feeds)
        after = self._fragments.standalone(replace(new, measured=()), failure.feeds)
        folder = self._reproducers.write(title, reason, (before, after), failure.feeds)
        return Outcome(Verdict.REJECTED, reason, reproducer=folder)
