"""A node's operands, and the axes that it works along, counted from the front."""

from graphopt.toolkit import axis_of, from_front, operand, padding, reduced_axes, sliced_axes

__all__ = ["axis_of", "from_front", "operand", "padding", "reduced_axes", "sliced_axes"]
