"""The rule for each operator: from the facts of a node's inputs to those of its outputs."""

from graphopt.graph.shapes.operators import (  # noqa: F401 (importing registers the rules)
    contrib,
    elementwise,
    indexing,
    linear,
    ml,
    reshaping,
    sources,
    spatial,
)
from graphopt.graph.shapes.operators.call import RULES, Call, Underivable
from graphopt.graph.shapes.operators.fallback import infer_with_onnx

__all__ = ["RULES", "Call", "Underivable", "infer_with_onnx"]
