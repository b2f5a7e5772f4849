"""The opset at which a run rewrites the model: its own, the user's, or the target's."""

from collections.abc import Sequence
from contextlib import suppress

import onnx
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.check.claim import Side
from graphopt.check.definitions import Definition
from graphopt.graph.dataflow import nested
from graphopt.graph.shapes import Shapes
from graphopt.opset.conversion import at_opset
from graphopt.opset.table import ML
from graphopt.ort.providers import require_opset
from graphopt.plugins.plan import Plan
from graphopt.rewrite.rule import Phase
from graphopt.run.attempts import Attempt, Attempts


def at_requested_opset(
    model: ir.Model, version: int | None, definitions: Sequence[Definition]
) -> ir.Model:
    """Also lowers `ai.onnx.ml` to the version released with that opset, if its nodes allow."""
    if version is None:
        return model
    if version != (current := model.opset_imports.get("", 0)):
        standard = {known.op_type: known.function for known in definitions if not known.domain}
        model = at_opset(model, version, standard)
        if version > current:
            require_opset(version)
    released = min(ml for _, _, opset, ml, *_ in onnx.helper.VERSION_TABLE if opset >= version)
    with suppress(InputError):
        while model.opset_imports.get(ML, 0) > released:
            model = at_opset(model, model.opset_imports[ML] - 1, domain=ML)
    return model


def at_best_opset(attempts: Attempts, model: ir.Model, plan: Plan) -> tuple[Attempt, str]:
    """The passes' result at an opset in which every operator left in it has a kernel."""
    newest, own = plan.target.newest_opset, model.opset_imports.get("", 0)
    if newest and own > newest:
        model = at_requested_opset(model, newest, attempts.definitions)
    attempt, note = _at_most(attempts, model, plan, plan.target.opset)
    if newest:
        hints = attempt.journal.hints
        attempt.journal.hints = [hint for hint in hints if (hint.opset or 0) <= newest]
    limits, reached = plan.target.last_opsets, attempt.model.opset_imports.get("", 0)
    left = {node.op_type for node in nested(attempt.model.graph) if not node.domain}
    lost = sorted(name for name in left if limits.get(name, reached) < reached)
    if not lost:
        return attempt, note
    ceiling = min(limits[name] for name in lost)
    cause = f"{plan.target.name} has no kernel for {' or '.join(lost)} after opset {ceiling}"
    if ceiling >= model.opset_imports[""]:
        attempt, _ = _at_most(attempts, model, plan, ceiling)
    else:
        try:
            attempt = attempts.settled(at_requested_opset(model, ceiling, attempts.definitions))
        except InputError as error:
            return attempt, f"{cause}, but {error}"
    attempt.journal.hints = [hint for hint in attempt.journal.hints if hint.opset is None]
    return attempt, f"the opset is {attempt.model.opset_imports['']}, because {cause}"


def _at_most(
    attempts: Attempts, model: ir.Model, plan: Plan, wanted: int | None
) -> tuple[Attempt, str]:
    """The passes' result at `wanted`, unless they do as much at the least that they need."""
    least, note = _raised(attempts, model, plan.needed_opset)
    current = least.opset_imports.get("", 0)
    if (wanted or 0) <= current:
        return attempts.settled(least), note
    highest, higher_note = _raised(attempts, model, wanted)
    higher = attempts.settled(highest)
    written = {
        name for record in higher.journal.records if record.committed for name in record.added
    }
    # An operator of another domain may have the name of a standard one.
    left = {(bool(node.domain), node.op_type) for node in nested(higher.model.graph)}
    written -= {name for is_foreign, name in left if is_foreign and (False, name) not in left}
    is_new = (onnx.defs.has(name) and not onnx.defs.has(name, current) for name in written)
    if highest is model or any(is_new):
        return higher, higher_note
    lower = attempts.settled(least)
    lower.journal.hints = higher.journal.hints  # Its own would only ask for the higher opset.
    later = {found.name for found in plan.passes if found.phase >= Phase.LAYOUT}
    gains, same = ({name for name, *_ in each.journal.commits} & later for each in (higher, lower))
    return (higher, higher_note) if gains - same else (lower, note)


def _raised(attempts: Attempts, model: ir.Model, wanted: int | None) -> tuple[ir.Model, str]:
    """Raise the opset unasked only where the result can be checked, and as far as it loads.

    The text says why it went no further, if it fell short.
    """
    current = model.opset_imports.get("")
    if not (wanted and current and wanted > current):
        return model, ""
    obstacle = ""
    for version in range(wanted, current, -1):
        try:
            upgraded, failure = at_opset(model, version), None
            side = Side.whole(upgraded, Shapes(upgraded))
        except InputError as error:
            failure = str(error)
        if not attempts.reference.samples:  # Asked only now, since the original is still running.
            return model, ""
        failure = failure or attempts.reference.checker.load_failure(side)
        if failure is None:
            return upgraded, obstacle and f"the opset goes no higher than {version}: {obstacle}"
        obstacle = failure
    return model, obstacle and f"the opset stays {current}: {obstacle}"
