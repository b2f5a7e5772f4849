"""Asking the opset and the target whether a fused operator may be written."""

from collections.abc import Mapping

from graphopt import Decline, Node, Rewrite, Rewriter, Value

# What a hint calls each operator's pattern, and the first opset that has the operator.
_OPERATORS = {
    "Attention": ("attention", 23),
    "Gelu": ("GELU", 20),
    "GroupNormalization": ("GroupNorm", 21),
    "InstanceNormalization": ("InstanceNorm", 6),
    "LayerNormalization": ("LayerNorm", 17),
    "Mish": ("Mish", 18),
    "MultiHeadAttention": ("attention", 1),
    "RMSNormalization": ("RMSNorm", 23),
    "RotaryEmbedding": ("rotary embedding", 23),
    "Softmax": ("softmax", 1),
    "Softplus": ("softplus", 1),
}


def require_operator(rw: Rewriter, op_type: str) -> None:
    """Decline with a hint if the target or the opset rules out an operator."""
    pattern, opset = _OPERATORS[op_type]
    if not rw.target.writes(op_type):
        raise _kept(rw, op_type, rw.target.avoids[op_type])
    if rw.opset < opset:
        raise Decline(
            f"{pattern} pattern[|s] found; `--opset {opset}` fuses [it|them]",
            hint=True,
            opset=opset,
        )


def propose(rw: Rewriter, fused: Node, replace: Mapping[Value, Value]) -> Rewrite:
    """The rewrite that brings in `fused`, if that node is within the target's limits."""
    if reason := rw.target.objection(rw, fused):
        raise _kept(rw, fused.op_type, reason)
    return Rewrite(replace, note=rw.target.notes.get(fused.op_type, ""))


def _kept(rw: Rewriter, op_type: str, reason: str) -> Decline:
    pattern, opset = _OPERATORS[op_type]
    asked = rw.options.opset or 0
    flags = "--target portable" + (f" --opset {opset}" if asked < opset else "")
    return Decline(
        f"{pattern} pattern[|s] found, and kept for {rw.target.name} ({reason}); "
        f"`{flags}` fuses [it|them]",
        hint=True,
    )
