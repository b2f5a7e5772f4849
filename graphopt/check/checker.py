"""The checker. Every claim comes here, and leaves with its evidence."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import onnx_ir as ir
from onnx.helper import make_tensor_type_proto

from graphopt.accuracy.measuring import measure
from graphopt.check.claim import Claim, Equal, Side, Within
from graphopt.check.compare.sampling import Sampling
from graphopt.check.evidence import Evidence, Method, Verdict
from graphopt.check.execute import programs
from graphopt.check.execute.context import Context
from graphopt.check.execute.jobs import Sample
from graphopt.check.execute.recall import digest
from graphopt.check.execute.writer import Unwritable, Writer
from graphopt.check.inputs.sizing import EVEN, ODD
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import nested
from graphopt.graph.operators import PRODUCTS
from graphopt.ort.background import Background, done
from graphopt.ort.placement import find_placement
from graphopt.ort.session import Program, RunError
from graphopt.ort.worker import WorkerError

OBSTACLES = (RunError, Unwritable, WorkerError)
"""What keeps a check from an answer."""


class Checker:
    """With `code`, a digest of the plugins' own, what was verified is kept for later runs."""

    def __init__(self, context: Context, code: bytes = b"") -> None:
        self.context, self.code = context, code if context.recall.is_on else b""
        self._regions: dict[bytes, Future[Evidence]] = {}

    def check(self, claim: Claim) -> Evidence:
        return self.begin(claim).result()

    def begin(self, claim: Claim, background: Background | None = None) -> Future[Evidence]:
        """A region may be left to run in the `background`. Its model is free to change even so."""
        relation = claim.relation
        if isinstance(relation, Within):
            return done(self._concluded(partial(self._measure, claim, relation)))
        if claim.old.path:
            return done(self._recalled_model(claim, relation))
        try:
            return self._begin_region(claim, relation, background)
        except OBSTACLES as error:
            return done(self._signed(_unchecked(error)))

    def _concluded(self, check: Callable[[], Evidence]) -> Evidence:
        try:
            return self._signed(check())
        except OBSTACLES as error:
            return self._signed(_unchecked(error))

    def _signed(self, evidence: Evidence) -> Evidence:
        return replace(evidence, provider=self.context.provider, device=self.context.device)

    def _measure(self, claim: Claim, relation: Within) -> Evidence:
        return replace(measure(claim, relation, self.context), method=Method.MEASURED)

    def _begin_region(
        self, claim: Claim, relation: Equal, background: Background | None
    ) -> Future[Evidence]:
        """Regions with the same nodes, constants and shapes are verified once for all.

        For rules that are trusted with the `background`, so are those that differ only in weights
        that both sides apply alike.
        """
        sampling, sizing = Sampling(claim, relation, self.context), relation.sizing
        layouts = [sizing.shapes(sizing.schedule(lengths)) for lengths in (ODD, EVEN)]
        if background and (weights := _passed_through(claim)):
            sides = [_without(weights, side, self.context) for side in (claim.old, claim.new)]
        else:
            sides = [sampling.plain.old, sampling.plain.new]
        region = sides, sampling.plain.growth, relation.domains, layouts, relation.known
        if (known := self._regions.get(key := digest(region))) is None or _is_void(known):
            causes = relation.premises, region, [value.name for value in claim.old.outputs]
            if relation.premises and (earlier := self.context.recall.get(causes)):
                self._regions[key] = done(earlier)
                return self._regions[key]
            conclude = partial(self._concluded, sampling.plan())
            if relation.premises:
                conclude = partial(self.context.recall, causes, conclude, bool)
            can_wait = background is not None and sampling.leave_model()
            self._regions[key] = (
                background.submit(conclude) if background and can_wait else done(conclude())
            )
        return self._regions[key]

    def _recalled_model(self, claim: Claim, relation: Equal) -> Evidence:
        check = partial(self._concluded, partial(self._check_model, claim, relation))
        if not (relation.premises and claim.new.path):
            return check()
        samples = [
            each for each in (*relation.known, *relation.broadcasts) if isinstance(each, Sample)
        ]
        terms = [sample.probe for sample in samples], relation.effort, relation.is_composed
        causes = relation.premises, self.context.content_of(claim.new.path), terms
        return self.context.recall(causes, check, bool)

    def _check_model(self, claim: Claim, relation: Equal) -> Evidence:
        if failure := self._refused_by_the_runtime(claim):
            return Evidence(Verdict.REJECTED, reason=f"ONNX Runtime cannot load it: {failure}")
        if not relation.known:
            return Evidence(Verdict.UNCHECKED)
        sampling = Sampling(claim, relation, self.context)
        evidence = sampling.plan()()
        if not evidence or self.context.provider == "cpu":
            return evidence
        program = programs.deployed(claim.new, self.context)
        feeds = program.named(sampling.findings[0].sample.probe.feeds(relation.domains))
        return replace(
            evidence,
            placement=self.context.call(find_placement, program, self.context.backend(), feeds),
        )

    def _refused_by_the_runtime(self, claim: Claim) -> str | None:
        """Why the new file does not load although the old one does, where no run will tell."""
        assert isinstance(claim.relation, Equal)
        stand_ins = self.context.definitions.names(claim.new.nodes)
        if claim.relation.known and not (stand_ins or claim.new.seeds):
            return None
        return self.refusal(claim.old, claim.new)

    def refusal(self, old: Side, new: Side) -> str | None:
        """Why `new` does not load although `old` does, unless for a kernel of another device."""
        failure, stand_ins = self.load_failure(new), self.context.definitions.names(new.nodes)
        if failure is None or any(name.rpartition("::")[2] in failure for name in stand_ins):
            return None
        return None if self.load_failure(old) else failure

    def load_failure(self, side: Side) -> str | None:
        """Why ONNX Runtime refuses `side`: its file if it has one, and else without its weights."""
        try:
            program = Program(str(side.path)) if side.path else Writer(side, self.context).program()
            self.context.run(program, self.context.backend(), [])
        except OBSTACLES as error:
            return str(error)
        return None


def _passed_through(claim: Claim) -> list[ir.Value]:
    """The weights that both sides give to the same kinds of layer, and to nothing else."""
    uses: list[dict[ir.Value, list[tuple[str, int]]]] = [{}, {}]
    for found, side in zip(uses, (claim.old, claim.new), strict=True):
        for node in nested(side.nodes):
            for at, value in enumerate(node.inputs):
                if value is not None and value.const_value and constant_tensor(value):
                    found.setdefault(value, []).append((node.op_type, at))
    return [
        value
        for value, places in uses[0].items()
        if places == uses[1].get(value) and all(name in PRODUCTS for name, _ in places)
    ]


def _without(weights: Sequence[ir.Value], side: Side, context: Context) -> Program:
    """`side` with only the types and shapes of `weights`, to tell it from others."""
    inputs = {**side.inputs, **{f"weight{at}": value for at, value in enumerate(weights)}}
    tensors = (value.const_value for value in weights if value.const_value)
    types = [make_tensor_type_proto(each.dtype, each.shape.numpy()) for each in tensors]
    program = Writer(replace(side, inputs=inputs, types=[*side.types, *types]), context).program()
    blank = program.named(dict.fromkeys(inputs.keys() - side.inputs.keys()))
    return replace(program, weights={n: x for n, x in program.weights.items() if n not in blank})


def _is_void(check: Future[Evidence]) -> bool:
    """A rejection is found again, since its reason and its inputs are those of one place."""
    if not check.done():
        return False
    return (
        check.cancelled() or bool(check.exception()) or check.result().verdict is Verdict.REJECTED
    )


def _unchecked(error: Exception) -> Evidence:
    cause = "the old nodes do not run: " if isinstance(error, RunError) else ""
    return Evidence(Verdict.UNCHECKED, reason=f"{cause}{error}")
