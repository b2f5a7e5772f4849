"""What the report says where the opset or the target rules out what a rule has drafted."""

from dataclasses import replace
from functools import cache

import onnx
import onnx_ir as ir

from graphopt.base.options import Options
from graphopt.graph.change import is_draft
from graphopt.graph.dataflow import upstream
from graphopt.graph.decline import Decline, MissingOperator
from graphopt.rewrite.proposal import Replacement, as_rewrite
from graphopt.rewrite.rewriter import Rewriter


def hinted(rw: Rewriter, subject: str, answer: Replacement, root: ir.Node) -> Replacement:
    """`answer` with the target's note on what it writes, or a hint at why it cannot be written."""
    if isinstance(answer, MissingOperator):
        return _hint(rw, subject, "", answer.op_type, rw.target.avoids.get(answer.op_type))
    if answer is None or isinstance(answer, Decline):
        return answer
    rewrite = as_rewrite(answer, root)
    results = [new for new in rewrite.replace.values() if isinstance(new, ir.Value)]
    present = {node.op_identifier() for node in rw._seen if node.graph is not None}
    written = [n for n in upstream(results, is_draft)[0] if n.op_identifier() not in present]
    for node in reversed(written):
        is_early = not node.domain and rw.opset < _first_opset(node.op_type)
        if (objection := rw.target.objection(rw, node)) or is_early:
            return _hint(rw, subject, node.domain, node.op_type, objection)
    notes = filter(None, [rewrite.note, *(rw.target.notes.get(node.op_type) for node in written)])
    return replace(rewrite, note=next(notes, ""))


def _hint(rw: Rewriter, subject: str, domain: str, op_type: str, objection: str | None) -> Decline:
    found, opset = f"{subject} pattern[|s] found", _first_opset(op_type)
    if objection is None:
        flags = f"--opset {opset}"
        return Decline(f"{found}; `{flags}` fuses [it|them]", hint=True, flags=flags, opset=opset)
    kept = f"{found}, and kept for {rw.target.name} ({objection})"
    if domain:
        return Decline(kept, hint=True)
    flags = f"--target {Options.target}" + f" --opset {opset}" * ((rw.options.opset or 0) < opset)
    return Decline(f"{kept}; `{flags}` fuses [it|them]", hint=True, flags=flags)


@cache
def _first_opset(op_type: str) -> int:
    """Not counting a version that the standard has withdrawn."""
    opsets = (n for n in range(onnx.defs.onnx_opset_version() + 1) if onnx.defs.has(op_type, n))
    return next((n for n in opsets if not onnx.defs.get_schema(op_type, n).deprecated), 0)
