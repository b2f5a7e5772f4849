"""Values that follow from constants alone, computed once and stored."""

import math
from collections.abc import Iterator

from graphopt import (
    DataType,
    Decline,
    Node,
    Pass,
    Phase,
    Replacement,
    Rewrite,
    Rewriter,
    Value,
    graph_rule,
)
from graphopt.toolkit import is_used, static

_LARGEST_STEP_BYTES = 1 << 30
_SMALL_BYTES = 128
_SMALL_CAST_ELEMENTS = 256
_NEVER = frozenset(
    {"Constant", "DequantizeLinear", "If", "Loop", "QuantizeLinear", "Scan", "SequenceMap"}
)


@graph_rule
def constant_expression(rw: Rewriter) -> Iterator[Replacement]:
    """Fold whole expressions, so that a large step between two small ones is no obstacle."""
    foldable: dict[Node, None] = {}
    for node in rw.graph:
        if _is_foldable(rw, node, foldable):
            foldable[node] = None
    ends = [node for node in foldable if any(_escapes(value, foldable) for value in node.outputs)]
    yield _fold_small_ones(rw, ends, foldable)
    tried = set()
    while ends:
        node = ends.pop()
        if node.graph is None or node in tried:
            continue
        tried.add(node)
        proposal = _fold(rw, node, foldable)
        yield proposal
        if isinstance(proposal, Decline) or not proposal.committed:
            ends += _sources(node, foldable)


def _is_foldable(rw: Rewriter, node: Node, foldable: dict[Node, None]) -> bool:
    for value in filter(None, node.inputs):
        if value.producer() not in foldable and rw.tensor(value) is None:
            return False
    if node.op_type in _NEVER or not rw.is_deterministic(node) or rw.is_kept(node):
        return False
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        return False
    too_large = any((_bytes(rw, value) or 0) > _LARGEST_STEP_BYTES for value in node.outputs)
    return not too_large and not _unpacks_weights(rw, node)


def _unpacks_weights(rw: Rewriter, node: Node) -> bool:
    """A Cast that widens a matrix is how a model stores its weights compactly."""
    if node.op_type != "Cast" or (stored := rw.tensor(node.inputs[0])) is None:
        return False
    wanted = DataType(rw.attribute(node, "to"))
    if not wanted.is_floating_point() or stored.dtype in (DataType.BOOL, DataType.STRING):
        return False
    if stored.dtype.bitwidth <= 8:
        return len(stored.shape) > 1 or stored.size > _SMALL_CAST_ELEMENTS
    return stored.dtype.bitwidth < wanted.bitwidth and stored.size > _SMALL_CAST_ELEMENTS


def _escapes(value: Value, foldable: dict[Node, None]) -> bool:
    return value.is_graph_output() or any(use.node not in foldable for use in value.uses())


def _sources(node: Node, foldable: dict[Node, None]) -> list[Node]:
    producers = (value.producer() for value in filter(None, node.inputs))
    return [producer for producer in producers if producer is not None and producer in foldable]


def _fold_small_ones(rw: Rewriter, ends: list[Node], foldable: dict[Node, None]) -> Replacement:
    """Shapes and axes come by the hundred, so try one check for all of them."""
    values = (value for node in ends for value in node.outputs if _escapes(value, foldable))
    sizes = {value: _bytes(rw, value) for value in values}
    small = {value: size for value, size in sizes.items() if size and size <= _SMALL_BYTES}
    if len(small) < 2 or sum(small.values()) > rw.allowed_growth:
        return None
    try:
        arrays = rw.evaluate(list(small))
    except Decline as decline:
        return decline
    return Rewrite(dict(zip(small, arrays, strict=True)), tentative=True)


def _fold(rw: Rewriter, node: Node, foldable: dict[Node, None]) -> Rewrite | Decline:
    outputs = list(filter(is_used, node.outputs))
    room = _freed_bytes(rw, node, foldable) + rw.allowed_growth
    too_large = Decline("it would grow the file beyond --fold-limit")
    if sum(_bytes(rw, value) or 0 for value in outputs) > room:
        return too_large
    try:
        arrays = rw.folded(outputs)
    except Decline as decline:
        return decline
    if sum(array.nbytes for array in arrays) > room:
        return too_large
    return Rewrite(dict(zip(outputs, arrays, strict=True)))


def _freed_bytes(rw: Rewriter, end: Node, foldable: dict[Node, None]) -> int:
    """The size of the constants that only the expression ending in `end` reads."""
    going, freed = {end: None}, {}
    stack = [end]
    while stack:
        for value in filter(None, stack.pop().inputs):
            if _escapes(value, going):
                continue
            source = value.producer()
            if (tensor := rw.tensor(value)) is not None:
                freed[value] = tensor.nbytes if not tensor.dtype.is_string() else 0
            elif source is not None and source in foldable and source not in going:
                going[source] = None
                stack.append(source)
    return sum(freed.values())


def _bytes(rw: Rewriter, value: Value) -> int | None:
    shape, dtype = static(rw.shapes.shape(value)), rw.shapes.dtype(value)
    if shape is None or dtype is None or dtype.is_string():
        return None
    return int(math.prod(shape) * dtype.itemsize)


FOLD_CONSTANTS = Pass(
    "fold-constants",
    [constant_expression],
    description="Compute values that follow from constants, within --fold-limit",
    phase=Phase.CANONICALIZE,
)
