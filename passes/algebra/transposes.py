"""Transposes that are next to each other, or apart only by views of unit axes."""

from graphopt import Decline, Node, Replacement, Rewriter, Value, op, rule

from .axes import operand
from .operators import VIEWS
from .permutation import Perm, is_identity, perm_of, permute
from .uses import require_data, require_unshared
from .views import viewed_as, without_units

_LONGEST_CHAIN = 4


def transposed(rw: Rewriter, x: Value, perm: Perm) -> Value:
    return x if is_identity(perm) else rw.op.Transpose(x, perm=perm)


@rule(op.Transpose("x", name="transpose"))
def drop_idle_transpose(rw: Rewriter, x: Value, transpose: Node) -> Replacement:
    perm, shape = perm_of(rw, transpose), rw.shapes.shape(x)
    moved = [axis for axis, source in enumerate(perm) if axis != source]
    if not moved or (shape is not None and all(shape[axis] == 1 for axis in moved)):
        return x
    return Decline("it moves data")


@rule(op.Transpose(op.Transpose("x", name="inner"), name="outer"))
def merge_transposes(rw: Rewriter, x: Value, inner: Node, outer: Node) -> Replacement:
    return transposed(rw, x, permute(perm_of(rw, inner), perm_of(rw, outer)))


@rule(op(*VIEWS, "Transpose")(op(*VIEWS, "Transpose"), ..., name="last"))
def merge_across_unit_axes(rw: Rewriter, last: Node) -> Replacement:
    """Transposes, and views that only add or drop unit axes, are one Transpose and one view."""
    require_data(rw, last.outputs[0])
    chain = _chain_up_from(rw, last)
    shape = rw.shape(last.outputs[0])
    for length in range(len(chain), 1, -1):
        part = chain[:length]
        x = operand(part[-1])
        reorders = any(node.op_type == "Transpose" for node in part)
        if reorders and (length > 2 or rw.rank(x) == len(shape)):
            require_unshared(rw, *part[1:])
            perm = _as_one_transpose(rw, x, part[::-1])
            return viewed_as(rw, transposed(rw, x, perm), shape)
    return Decline("the chain is as short as it can be")


def _chain_up_from(rw: Rewriter, last: Node) -> list[Node]:
    chain: list[Node] = []
    node: Node | None = last
    while node is not None and len(chain) < _LONGEST_CHAIN and _keeps_long_axes(rw, node):
        chain.append(node)
        source = operand(node)
        node = rw.producer(source, *VIEWS, "Transpose") if rw.sole_consumer(source) else None
    return chain


def _keeps_long_axes(rw: Rewriter, node: Node) -> bool:
    if node.op_type == "Transpose":
        return True
    return without_units(rw.shape(operand(node))) == without_units(rw.shape(node.outputs[0]))


def _as_one_transpose(rw: Rewriter, x: Value, chain: list[Node]) -> Perm:
    """The permutation of `x` that orders its elements as `chain` does."""
    long_axes = [axis for axis, size in enumerate(rw.shape(x)) if size != 1]
    unit_axes = [axis for axis, size in enumerate(rw.shape(x)) if size == 1]
    for node in chain:
        if node.op_type == "Transpose":
            here = [axis for axis, size in enumerate(rw.shape(operand(node))) if size != 1]
            origin = dict(zip(here, long_axes, strict=True))
            long_axes = [origin[axis] for axis in perm_of(rw, node) if axis in origin]
    shape = rw.shape(chain[-1].outputs[0])
    if len(shape) != rw.rank(x):
        shape = rw.shape(x)
    return tuple((unit_axes if size == 1 else long_axes).pop(0) for size in shape)
