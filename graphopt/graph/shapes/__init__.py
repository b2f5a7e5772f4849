"""Symbolic shapes, and the contents of the small tensors that are computed from them."""

from graphopt.graph.shapes.arithmetic import at_least, exact_quotient, maximum, minimum
from graphopt.graph.shapes.inference import Shapes
from graphopt.graph.shapes.size import Dim, Size

__all__ = ["Dim", "Shapes", "Size", "at_least", "exact_quotient", "maximum", "minimum"]
