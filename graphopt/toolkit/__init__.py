"""What the built-in rules are written with, beyond patterns. Plugins may use it too."""

from graphopt.accuracy.search import Search
from graphopt.base.progress import counting
from graphopt.base.units import counted, format_size
from graphopt.graph.axes import Axis, Crossing, Way, crossing_of
from graphopt.graph.axes.settings import (
    axis_of,
    from_front,
    operand,
    operands,
    optional_operand,
    padding,
    perm_of,
    reduced_axes,
    sliced_axes,
)
from graphopt.graph.change import is_used
from graphopt.graph.dataflow import upstream
from graphopt.graph.index_map import REARRANGEMENTS, IndexMap, Loop
from graphopt.graph.operators import (
    BROADCASTING,
    COMMUTATIVE,
    ELEMENTWISE,
    FLOATS,
    ORT_DOMAIN,
    PRODUCTS,
    REDUCTIONS,
    UNARY,
    VIEWS,
)
from graphopt.graph.rounding import feeds_a_step
from graphopt.graph.shapes import exact_quotient
from graphopt.graph.shapes.facts import static
from graphopt.graph.value_table import ValueTable
from graphopt.interface.generation import DecoderPorts
from graphopt.ort.threads import in_parallel
from graphopt.ort.worker import Worker
from graphopt.rewrite.forms import Candidate, Form, form_rule

__all__ = [
    "BROADCASTING",
    "COMMUTATIVE",
    "ELEMENTWISE",
    "FLOATS",
    "ORT_DOMAIN",
    "PRODUCTS",
    "REARRANGEMENTS",
    "REDUCTIONS",
    "UNARY",
    "VIEWS",
    "Axis",
    "Candidate",
    "Crossing",
    "DecoderPorts",
    "Form",
    "IndexMap",
    "Loop",
    "Search",
    "ValueTable",
    "Way",
    "Worker",
    "axis_of",
    "counted",
    "counting",
    "crossing_of",
    "exact_quotient",
    "feeds_a_step",
    "form_rule",
    "format_size",
    "from_front",
    "in_parallel",
    "is_used",
    "operand",
    "operands",
    "optional_operand",
    "padding",
    "perm_of",
    "reduced_axes",
    "sliced_axes",
    "static",
    "upstream",
]
