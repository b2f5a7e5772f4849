"""BatchNormalization folded into the linear operator before it."""

from graphopt import Node, Pass, Phase, Replacement, Rewriter, op, rule

from .algebra.linear import PRODUCTS
from .algebra.scales import fold_next_step


@rule(op.BatchNormalization(op(*PRODUCTS)(name="linear"), ...))
def into_linear(rw: Rewriter, linear: Node) -> Replacement:
    return fold_next_step(rw, linear)


BATCH_NORM = Pass(
    "fold-batch-norm",
    [into_linear],
    description="Fold BatchNormalization into Conv, ConvTranspose, Gemm and MatMul",
    phase=Phase.CANONICALIZE,
)
