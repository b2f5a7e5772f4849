"""The two products of attention, whether MatMul or Einsum, as batches of matrices."""

import string

from graphopt import Decline, Node, Rewriter, Value
from graphopt.toolkit import operand

from .heads import Operand

_NOT_BATCHED = "a product is not one of two batches of matrices"


def query_and_key(rw: Rewriter, product: Node) -> tuple[Operand, Operand]:
    *inputs, result = _labels(rw, product)
    at = 0 if result[-2] in inputs[0] else 1
    leading, depth = result[:-2], "".join(label for label in inputs[0] if label not in result)
    return (
        _operand(operand(product, at), inputs[at], leading + result[-2] + depth),
        _operand(operand(product, 1 - at), inputs[1 - at], leading + result[-1] + depth),
    )


def value_and_output(rw: Rewriter, product: Node, weights: Value) -> tuple[Operand, Operand]:
    *inputs, result = _labels(rw, product)
    at = 0 if product.inputs[0] is weights else 1
    if product.inputs[1 - at] is weights:
        raise Decline("the weights are their own values")
    leading, (row, column) = inputs[at][:-2], tuple(inputs[at][-2:])
    depth = "".join(label for label in result if label not in inputs[at])
    return (
        _operand(operand(product, 1 - at), inputs[1 - at], leading + column + depth),
        _operand(product.outputs[0], result, leading + row + depth),
    )


def _labels(rw: Rewriter, product: Node) -> tuple[str, str, str]:
    """The axes of both operands and of the result, as Einsum writes them."""
    equation = rw.attribute(product, "equation", "...ij,...jk->...ik").replace(" ", "")
    terms = equation.replace("->", ",").split(",")
    rank = rw.rank(product.outputs[0])
    if len(product.inputs) != 2 or len(terms) != 3 or rank < 3:
        raise Decline(_NOT_BATCHED)
    unused = "".join(letter for letter in string.ascii_letters if letter not in equation)
    labels = [term.replace("...", unused[: rank - len(term) + len("...")]) for term in terms]
    values = (operand(product, 0), operand(product, 1), product.outputs[0])
    for value, axes in zip(values, labels, strict=True):
        if not rw.rank(value) == len(axes) == len(set(axes)) == rank:
            raise Decline(_NOT_BATCHED)
    return labels[0], labels[1], labels[2]


def _operand(value: Value, labels: str, wanted: str) -> Operand:
    if sorted(labels) != sorted(wanted):
        raise Decline(_NOT_BATCHED)
    return Operand(value, tuple(map(labels.index, wanted)))
