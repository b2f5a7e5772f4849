"""Checking each change to a model: by proof, by sampling its region, or by measuring it."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from graphopt.check.claim import Claim, Side, Within
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Method, Verdict
from graphopt.check.execute import programs
from graphopt.check.execute.context import Context
from graphopt.check.inputs.captures import Captures
from graphopt.check.prove.proof import is_proved
from graphopt.check.region_claims import RegionClaims
from graphopt.check.reproducer import Reproducers
from graphopt.graph.change import Change
from graphopt.graph.editor import Editor
from graphopt.graph.operators import FLOATS
from graphopt.ort.arrays import Feeds
from graphopt.ort.background import Background

_MEASURED_RUNS = 2


class RewriteChecks:
    """Checks changes to one editor's model, which starts out as a copy of the `reference`.

    With `lossy`, a change that states an error is held to that on those samples.
    """

    def __init__(
        self,
        editor: Editor,
        context: Context,
        reference: Callable[[], Reference],
        reproducers: Reproducers,
        background: Background,
    ) -> None:
        self._editor, self._shapes, self._reproducers = editor, editor.shapes, reproducers
        self._context, self._original, self._background = context, reference, background
        self._fitting: Captures | None = None

    @property
    def _reference(self) -> Reference:
        """Proofs do without it, so the passes need not wait until the original has run."""
        return self._original()

    @cached_property
    def _claims(self) -> RegionClaims:
        return RegionClaims(self._editor, self._reference)

    def allow_lossy(self, samples: Sequence[Feeds]) -> None:
        self._fitting = Captures(self._editor, self._context, samples)

    def check(self, change: Change, title: str, may_wait: bool) -> Evidence | Future[Evidence]:
        """If the evidence `may_wait`, its runs can go on while the model changes."""
        if change.error == math.inf and self._fitting is not None:
            return Evidence(Verdict.VERIFIED, method=Method.MEASURED)  # The budget alone judges it.
        if change.in_place and self._reference.samples:
            return Evidence(Verdict.VERIFIED)  # Until the check of the whole model says otherwise.
        if is_proved(change, self._editor.model, self._shapes):
            self._store_weights(change)
            return Evidence(Verdict.VERIFIED, method=Method.PROVED)
        old, new = self._claims.sides(change)
        if change.error is not None and self._fitting is not None:
            evidence = self._measure(old, new, change, change.error, self._fitting)
        else:
            claim = Claim(old, new, self._claims.equality(old, new, change.graph))
            checking = self._reference.checker.begin(claim, self._background if may_wait else None)
            if may_wait and not checking.done():
                return checking
            evidence = checking.result()
        if evidence.difference is None or change.tentative:
            return evidence
        inputs, old = evidence.difference.inputs, replace(old, outputs=list(change.replace))
        before, after = (programs.standalone(side, self._context, inputs) for side in (old, new))
        folder = self._reproducers.write(title, evidence.reason, (before, after), inputs)
        return replace(evidence, reproducer=folder)

    def _store_weights(self, change: Change) -> None:
        """As a run of the new nodes would, or rewritten weights would pile up in memory."""
        for value in (value for node in change.added for value in node.inputs if value):
            if type(tensor := value.const_value) is ir.Tensor and tensor.dtype in FLOATS:
                self._context.store_weight(value, tensor)

    def _measure(
        self, old: Side, new: Side, change: Change, rms: float, captures: Captures
    ) -> Evidence:
        # What replaces an output inherits its value, so later checks get unrounded inputs too.
        wanted = [*old.inputs.values(), *change.replace]
        runs = captures.reaching(change.graph)[:_MEASURED_RUNS]
        found = (captures.values(wanted, run) for run in runs)
        samples = [dict(zip(old.inputs, values, strict=False)) for values in found if values]
        if not samples:
            return Evidence(Verdict.UNCHECKED, reason="no sample reaches it")
        return self._reference.checker.check(Claim(old, new, Within(samples, rms=rms)))
