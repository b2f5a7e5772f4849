"""BatchNormalization folded into the linear operator before it."""

from graphopt import Node, Pass, Phase, Replacement, Rewriter, const, exclusive, op, optional, rule
from graphopt.toolkit import PRODUCTS

from .algebra.affine import Affine, batch_norm
from .algebra.linear import linear_of

_PRODUCT = op(*PRODUCTS)("_", const(), optional(const()), name="product")


@rule(batch_norm("norm", exclusive(_PRODUCT)))
def into_weights(rw: Rewriter, product: Node, norm: Affine) -> Replacement:
    """k (x W + b) + c = x (k W) + (k b + c)"""
    return linear_of(rw, product).with_outputs(norm)


BATCH_NORM = Pass(
    "fold-batch-norm",
    [into_weights],
    description="Fold BatchNormalization into Conv, ConvTranspose, Gemm and MatMul",
    phase=Phase.CANONICALIZE,
)
