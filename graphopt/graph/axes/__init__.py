"""How axes cross each operator. `table.py` has one entry for each."""

from graphopt.graph.axes.crossing import Axis, Crossing, Way
from graphopt.graph.axes.table import crossing_of

__all__ = ["Axis", "Crossing", "Way", "crossing_of"]
