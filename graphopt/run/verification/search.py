"""Searching for one rare input on which two whole models differ."""

import math
from collections.abc import Sequence
from dataclasses import replace

from graphopt.check.claim import Claim, Equal, Side
from graphopt.check.compare.comparing import Comparer
from graphopt.check.compare.reference import Reference
from graphopt.check.compare.tolerance import Mismatch
from graphopt.check.evidence import Evidence, Verdict
from graphopt.check.execute import programs
from graphopt.check.execute.jobs import Finding, Sample
from graphopt.check.inputs.planning import Planner
from graphopt.ort.arrays import Feeds

_FIRST_ROUND, _SUSPECTS = 200, 4


def find_rejection(reference: Reference, new: Side, hints: Sequence[Feeds]) -> Evidence | None:
    """A rejection of `new`, if many further inputs bring one. The first hold the `hints`."""
    domains = reference.domains_with(new)
    planner = Planner([reference.side, new], reference.sizing, domains, reference.context.seed)
    plan = [planner.around(hint, reference.ordinary_samples[0].probe) for hint in hints]
    plan += planner.scattered([each.probe for each in reference.samples])
    relation = Equal(reference.sizing, domains, (), effort=0)
    claim = Claim(reference.side, reference.seeded(new), relation)
    comparer = Comparer(claim, reference.context, programs.plain)
    for part in (plan[:_FIRST_ROUND], plan[_FIRST_ROUND:]):
        found = comparer.compare_plainly(domains, part, apart=True)
        # Measuring rounding takes many runs, so only the likeliest are judged in full.
        suspects = sorted(
            (f for f in found if isinstance(f, Finding) and f.problem), key=_closeness
        )
        again = comparer.answer(domains, [[each.sample.probe] for each in suspects[:_SUSPECTS]])
        samples = [each for each in again if isinstance(each, Sample)]
        evidence = reference.checker.check(
            replace(claim, relation=replace(relation, known=samples))
        )
        if evidence.verdict is Verdict.REJECTED:
            return evidence
    return None


def _closeness(finding: Finding) -> float:
    """A failure, a label or a NaN comes before any difference between numbers."""
    is_of_numbers = isinstance(finding.problem, Mismatch) and finding.problem.tolerance
    return -finding.error if is_of_numbers else -math.inf
