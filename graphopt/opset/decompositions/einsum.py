"""Einsum as matrix products and sums. No Reshape is used, so sizes may be unknown or zero."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphopt.graph.axes.settings import einsum_terms, operands
from graphopt.graph.builder import Builder
from graphopt.opset.step import Outputs, length

_NO_AXIS = "_"


class _Term(NamedTuple):
    """A tensor, with a label for each axis. The axes of an ellipsis get labels of their own."""

    value: ir.Value
    labels: str


def einsum(rw: Builder, node: ir.Node) -> Outputs:
    terms, output = _parsed(rw, node)
    result, *others = (_without_diagonals(rw, term) for term in terms)
    while others:
        other = others.pop(0)
        result = _product(rw, result, other, output + "".join(term.labels for term in others))
    return [_arranged(rw, _summed(rw, result, output), output)]


def _parsed(rw: Builder, node: ir.Node) -> tuple[list[_Term], str]:
    given, output = einsum_terms(rw.attribute(node, "equation"))
    terms, widest = [], ""
    for value, labels in zip(operands(node), given, strict=True):
        count = rw.rank(value) - len(labels) + 1 if "." in labels else 0
        ellipsis = "".join(chr(ord("α") + at) for at in reversed(range(count)))  # noqa: RUF001
        terms.append(_Term(value, labels.replace(".", ellipsis)))
        widest = max(widest, ellipsis, key=len)
    return terms, output.replace(".", widest)


def _without_diagonals(rw: Builder, term: _Term) -> _Term:
    value, labels = term
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) < axis:
            places = rw.op.Range(0, length(rw, value, axis), 1)
            rows, columns = (
                rw.op.Unsqueeze(places, axes=np.delete(np.arange(len(labels)), at))
                for at in (first, axis)
            )
            diagonal = rw.op.Where(rw.op.Equal(rows, columns), value, 0)
            value = rw.op.ReduceSum(diagonal, axes=[axis], keepdims=0)
            labels = labels[:axis] + labels[axis + 1 :]
    return _Term(value, labels)


def _product(rw: Builder, left: _Term, right: _Term, needed: str) -> _Term:
    """One label each for the rows, the inner axis and the columns. The rest broadcast."""
    left, right = _summed(rw, left, needed + right.labels), _summed(rw, right, needed + left.labels)
    labels = "".join(dict.fromkeys(left.labels + right.labels))
    sizes = [dict(zip(term.labels, rw.shape(term.value), strict=True)) for term in (left, right)]
    summed = [c for c in labels if c not in needed and (sizes[0][c] == 1) == (sizes[1][c] == 1)]
    if not summed:
        product = rw.op.Mul(_arranged(rw, left, labels), _arranged(rw, right, labels))
        return _summed(rw, _Term(product, labels), needed)
    row, column = (
        next((c for c in reversed(term.labels) if c not in other.labels), _NO_AXIS)
        for term, other in ((left, right), (right, left))
    )
    inner = summed[-1]
    batch = "".join(c for c in labels if c not in (row, inner, column))
    product = rw.op.MatMul(
        _arranged(rw, left, batch + row + inner), _arranged(rw, right, batch + inner + column)
    )
    return _summed(rw, _Term(product, batch + row + column), needed)


def _summed(rw: Builder, term: _Term, needed: str) -> _Term:
    """Summed over the axes that are not `needed`."""
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    value = rw.op.ReduceSum(term.value, axes=axes, keepdims=0) if axes else term.value
    return _Term(value, "".join(label for label in term.labels if label in needed))


def _arranged(rw: Builder, term: _Term, labels: str) -> ir.Value:
    """With its axes in the order of `labels`, and an axis of one for each that it lacks."""
    perm = [term.labels.index(label) for label in labels if label in term.labels]
    value = term.value if perm == sorted(perm) else rw.op.Transpose(term.value, perm=perm)
    missing = [axis for axis, label in enumerate(labels) if label not in term.labels]
    return rw.op.Unsqueeze(value, axes=missing) if missing else value
