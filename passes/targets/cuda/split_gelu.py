"""The gate of a diffusion transformer's feed-forward layer: left * Gelu(right) of two halves."""

from graphopt import Decline, Pass, Phase, Replacement, Rewriter, Value, const, op, rule
from graphopt.toolkit import ORT_DOMAIN

from ...common.axes import axis_of, operand


@rule(op.Mul("left", op.Gelu("right", approximate="none")))
def bias_split_gelu(rw: Rewriter, left: Value, right: Value) -> Replacement:
    split = rw.producer(left, "Split")
    if split is None or tuple(split.outputs) != (left, right):
        return None
    if axis_of(rw, split) != rw.rank(left) - 1 or rw.shape(left) != rw.shape(right):
        return Decline("the parts are not the halves of the last axis")
    whole = operand(split)
    if not all(map(rw.sole_consumer, (whole, left, right))):
        return Decline("a half, or the whole, is used elsewhere")
    found = rw.match(op.Add("x", const("bias")), whole)
    if found is None or found["bias"].shape != rw.shape(found["x"])[-1:]:
        return Decline("no bias vector is added before the split")
    fused = rw.node("BiasSplitGelu", found["x"], found["bias"], domain=ORT_DOMAIN)
    if reason := rw.target.objection(rw, fused):
        return Decline(f"Gelu [gate stays|gates stay] unfused: {reason}", hint=True)
    return fused.outputs


SPLIT_GELU = Pass(
    "fuse-split-gelu",
    [bias_split_gelu],
    description="Fuse a bias, a Split and a Gelu gate into CUDA's BiasSplitGelu",
    phase=Phase.LAYOUT,
)
