"""A residual Add before a LayerNormalization, kept from ONNX Runtime's own fusion.

It would merge the two into SkipLayerNormalization, whose CPU kernel takes several times as long
as both. It does not look for Sum, which computes the same.
"""

from graphopt import Decline, Node, Pass, Phase, Replacement, Rewriter, Value, op, rule, value

# ONNX Runtime fuses only sums of 3-D tensors.
_A, _B = (value(name, shape=("_", "_", "_")) for name in "ab")


@rule(op.LayerNormalization(op.Add(_A, _B, name="add"), ...))
def sum_before_layer_norm(rw: Rewriter, a: Value, b: Value, add: Node) -> Replacement:
    if add.graph is not rw.graph:
        return Decline("the sum is in an outer graph")
    return {add.outputs[0]: rw.op.Sum(a, b)}


RESIDUAL_NORM = Pass(
    "avoid-skip-norm",
    [sum_before_layer_norm],
    description="Keep ONNX Runtime from fusing Add and LayerNormalization into a slower kernel",
    phase=Phase.LAYOUT,
)
