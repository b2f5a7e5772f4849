"""Sequences whose items can be told apart without running the model."""

from collections.abc import Iterator

import numpy as np

from graphopt import (
    Array,
    DataType,
    Decline,
    Node,
    Replacement,
    Rewrite,
    Rewriter,
    Value,
    graph_rule,
    op,
    rule,
    value,
)
from graphopt.toolkit import operand, operands, optional_operand

_READERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence")
_EDITS = ("SequenceInsert", "SequenceErase", "Identity")
_MAX_ITEMS = 1024


@graph_rule
def unpack_sequences(rw: Rewriter) -> Iterator[Replacement]:
    """One proposal for all readers of what grows from one first sequence, to split it once."""
    families: dict[Value, list[Node]] = {}
    for node in rw.graph:
        if node.op_type in _READERS and not node.domain and (sequence := node.inputs[0]):
            families.setdefault(_history(sequence)[0], []).append(node)
    for readers in families.values():
        items: dict[Value, list[Value]] = {}
        try:
            live = [node for node in readers if node.graph is rw.graph]
            replace = {node.outputs[0]: _read(rw, node, items) for node in live}
        except Decline as reason:
            yield reason
        else:
            yield Rewrite(replace)


def _history(sequence: Value) -> list[Value]:
    """The sequences that `sequence` was edited from, oldest first, and itself."""
    history = [sequence]
    while (node := history[-1].producer()) and node.op_type in _EDITS and not node.domain:
        history.append(operand(node))
    return history[::-1]


def _read(rw: Rewriter, reader: Node, known: dict[Value, list[Value]]) -> Value | Array:
    items: list[Value] = []
    for sequence in _history(operand(reader)):
        if sequence not in known:
            known[sequence] = _items(rw, sequence, items)
        items = known[sequence]
    if reader.op_type == "SequenceLength":
        return np.array(len(items), np.int64)
    if reader.op_type == "SequenceAt":
        return items[_position(rw, reader, 1, len(items), len(items) - 1)]
    if not items:
        raise Decline("the sequence is empty")
    axis = rw.attribute(reader, "axis")
    if rw.attribute(reader, "new_axis"):
        items = [rw.op.Unsqueeze(item, axes=[axis]) for item in items]
    return rw.op.Concat(*items, axis=axis)


def _items(rw: Rewriter, sequence: Value, before: list[Value]) -> list[Value]:
    """The items of `sequence`, given those of the sequence that it was edited from."""
    node = rw.producer(sequence, "SequenceEmpty", "SequenceConstruct", "SplitToSequence", *_EDITS)
    if node is None:
        raise Decline("the sequence is made at run time")
    inputs = operands(node)
    if node.op_type == "SplitToSequence":
        return _split(rw, node, *inputs)
    if node.op_type == "SequenceInsert":
        position = _position(rw, node, 2, len(before), len(before))
        return [*before[:position], inputs[1], *before[position:]]
    if node.op_type == "SequenceErase":
        position = _position(rw, node, 1, len(before), len(before) - 1)
        return before[:position] + before[position + 1 :]
    return before if node.op_type == "Identity" else inputs


def _position(rw: Rewriter, node: Node, index: int, length: int, last: int) -> int:
    """The position that an optional input of `node` names, counted from the front."""
    given = optional_operand(node, index)
    contents = (last,) if given is None else rw.shapes.contents(given)
    if not contents or not isinstance(contents[0], int) or not -length <= contents[0] <= last:
        raise Decline("a position is not a constant within the sequence")
    return contents[0] + length if contents[0] < 0 else contents[0]


def _split(rw: Rewriter, node: Node, x: Value, split: Value | None = None) -> list[Value]:
    axis = rw.attribute(node, "axis")
    if split is not None and rw.rank(split) == 1:
        (count,) = rw.shape(split)
        if not isinstance(count, int) or not count:
            raise Decline("the number of parts is dynamic")
        lengths = rw.constant(split)
        if lengths is not None:
            return _parts(rw, x, axis, lengths.tolist())
        if rw.opset < 13:
            raise Decline("Split takes computed lengths only from opset 13")
        as_int64 = rw.op.Cast(split, to=int(DataType.INT64))
        return list(rw.node("Split", x, split=as_int64, axis=axis, outputs=count).outputs)
    total = rw.shape(x)[axis]
    (chunk,) = (1,) if split is None else rw.shapes.contents(split) or (0,)
    if not (isinstance(total, int) and isinstance(chunk, int) and 0 < total <= chunk * _MAX_ITEMS):
        raise Decline("the number of parts is dynamic")
    if not rw.attribute(node, "keepdims"):
        if split is None:
            return [rw.op.Gather(x, np.int64(index), axis=axis) for index in range(total)]
        if chunk == 1:
            raise Decline("runtimes differ on whether keepdims applies")
    return _parts(rw, x, axis, [min(chunk, total - start) for start in range(0, total, chunk)])


def _parts(rw: Rewriter, x: Value, axis: int, lengths: list[int]) -> list[Value]:
    return list(rw.node("Split", x, split=lengths, axis=axis, outputs=len(lengths)).outputs)


_ROWS = op.SplitToSequence("x", name="split")


@rule(op.SequenceLength(_ROWS) | op.SequenceAt(_ROWS, value("position", shape=())))
def index_split(rw: Rewriter, x: Value, split: Node, position: Value | None) -> Replacement:
    """A split into single rows is the tensor itself, however many rows it has."""
    axis = rw.attribute(split, "axis")
    if position is None:
        return rw.op.Gather(rw.op.Shape(x), np.int64(axis))
    if rw.attribute(split, "keepdims"):
        position = rw.op.Unsqueeze(position, axes=[0])
    return rw.op.Gather(x, position, axis=axis)
