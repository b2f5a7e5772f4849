"""Constraints on who reads a value, which decide whether a rewrite gains anything."""

from graphopt import Node, Rewriter, Value, constraint
from graphopt.toolkit import feeds_a_step

_SMALL_CONSTANT_BYTES = 1024


def readers(value: Value) -> list[Node]:
    """The nodes that read `value`, drafts aside."""
    return [node for node in value.consumers() if node.graph is not None]


@constraint("it computes sizes")
def data(rw: Rewriter, value: Value) -> bool:
    """Not arithmetic on sizes, which the shape passes rebuild as a whole."""
    return rw.shapes.contents(value) is None


@constraint("it feeds Floor, Ceil, Round or a Cast to integers")
def free_to_round(rw: Rewriter, value: Value) -> bool:
    """Its last bit cannot decide a size, an index or a whole number."""
    return not feeds_a_step(value)


@constraint("it is computed in another graph")
def local(rw: Rewriter, value: Value) -> bool:
    return value.graph is rw.graph


def is_free_to_change(rw: Rewriter, constant: Value) -> bool:
    """Whether one reader can be given an altered `constant` without growing the file."""
    tensor = rw.tensor(constant)
    if tensor is None:
        return False
    return tensor.nbytes <= _SMALL_CONSTANT_BYTES or rw.sole_consumer(constant) is not None


STORED_TWICE = "a shared constant would have to be stored twice"
own = constraint(STORED_TWICE)(is_free_to_change)
