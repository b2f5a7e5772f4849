"""A residual Add before a LayerNormalization, kept from ONNX Runtime's own fusion.

It would merge the two into SkipLayerNormalization, whose CPU kernel takes several times as long
as both. It does not look for Sum, which computes the same.
"""

from graphopt import Decline, Node, Pass, Phase, Replacement, Rewriter, Value, op, rule


@rule(op.LayerNormalization(op.Add("a", "b", name="add"), ...))
def sum_before_layer_norm(rw: Rewriter, a: Value, b: Value, add: Node) -> Replacement:
    if rw.rank(a) != 3 or rw.rank(b) != 3:
        return Decline("ONNX Runtime fuses only sums of 3-D tensors")
    if add.graph is not rw.graph:
        return Decline("the sum is in an outer graph")
    return {add.outputs[0]: rw.op.Sum(a, b)}


RESIDUAL_NORM = Pass(
    "avoid-skip-norm",
    [sum_before_layer_norm],
    description="Keep ONNX Runtime from fusing Add and LayerNormalization into a slower kernel",
    phase=Phase.LAYOUT,
)
