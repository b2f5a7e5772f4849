"""The gate of a diffusion transformer's feed-forward layer: left * Gelu(right) of two halves."""

from graphopt import Array, Pass, Phase, Replacement, Rewriter, Value, const, op, rule, value
from graphopt.toolkit import ORT_DOMAIN

_BIASED = op.Add(value("x", shape=(..., "width")), const("bias", shape=["width"]))
_LEFT, _RIGHT = op.Split(_BIASED, ..., axis=-1).outputs(2, shape=(..., "half"))


@rule(op.Mul(_LEFT, op.Gelu(_RIGHT, approximate="none")), exclusive=True, hint="Gelu gate")
def bias_split_gelu(rw: Rewriter, x: Value, bias: Array) -> Replacement:
    return rw.domain(ORT_DOMAIN).BiasSplitGelu(x, bias)


SPLIT_GELU = Pass(
    "fuse-split-gelu",
    [bias_split_gelu],
    description="Fuse a bias, a Split and a Gelu gate into CUDA's BiasSplitGelu",
    phase=Phase.LAYOUT,
)
