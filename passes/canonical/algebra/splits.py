"""Sibling Slices and Gathers that between them take all of an axis, as one Split."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from graphopt import (
    Array,
    Decline,
    Node,
    Replacement,
    Rewriter,
    Value,
    attr,
    const,
    extractor,
    graph_rule,
    op,
)
from graphopt.toolkit import VIEWS, operand

from ...common.uses import data
from .slices import single_window


class _Piece(NamedTuple):
    node: Node
    axis: int
    window: range
    drops_axis: bool = False


@extractor(op.Slice(data("_"), ..., name="node"))
def _slice(rw: Rewriter, node: Node) -> _Piece:
    return _Piece(node, *single_window(rw, node))


@extractor(op.Gather(data("x"), const("indices"), name="node", axis=attr("axis")))
def _gather(rw: Rewriter, x: Value, indices: Array, axis: int, node: Node) -> _Piece | None:
    """Of one run of indices, on an axis of known size."""
    if indices.ndim > 1 or not indices.size or not isinstance(size := rw.shape(x)[axis], int):
        return None
    taken = [index + size if index < 0 else index for index in indices.ravel().tolist()]
    window = range(taken[0], taken[0] + len(taken))
    return _Piece(node, axis, window, indices.ndim == 0) if taken == list(window) else None


@graph_rule
def siblings_to_split(rw: Rewriter) -> Iterator[Replacement]:
    families: dict[tuple[Value, int], list[_Piece]] = defaultdict(list)
    for result in (node.outputs[0] for node in rw.graph if node.op_type in ("Slice", "Gather")):
        if piece := _slice.of(rw, result) or _gather.of(rw, result):
            families[operand(piece.node), piece.axis].append(piece)
    yield None  # What was read so far belongs to no one proposal.
    for (_, axis), pieces in families.items():
        try:
            yield _split(rw, axis, pieces)
        except Decline as reason:
            yield reason


def _split(rw: Rewriter, axis: int, pieces: list[_Piece]) -> Replacement:
    # An earlier Split may have taken the place of the source, so it is read only now.
    x = operand(pieces[0].node)
    tiling = _tiling(pieces)
    if len(tiling) < 2 or tiling[-1].window.stop != rw.shape(x)[axis]:
        return Decline("the pieces do not take all of the axis once")
    if sum(_goes_for_good(rw, piece) for piece in tiling) < 2:
        return Decline("the Split and its Squeezes would be no fewer nodes")
    sizes = [len(piece.window) for piece in tiling]
    split = rw.node("Split", x, outputs=len(sizes), axis=axis, split=sizes)
    return {
        piece.node.outputs[0]: rw.op.Squeeze(part, axes=[axis]) if piece.drops_axis else part
        for piece, part in zip(tiling, split.outputs, strict=True)
    }


def _tiling(pieces: list[_Piece]) -> list[_Piece]:
    """The pieces that reach furthest from the start of the axis, without gap or overlap."""
    reaching: dict[int, _Piece] = {}
    for piece in sorted(pieces, key=lambda piece: piece.window.start):
        if piece.window.start == 0 or piece.window.start in reaching:
            reaching[piece.window.stop] = piece
    tiling, end = [], max(reaching, default=0)
    while end:
        tiling.append(reaching[end])
        end = reaching[end].window.start
    return tiling[::-1]


def _goes_for_good(rw: Rewriter, piece: _Piece) -> bool:
    """Whether no Squeeze takes the place of `piece`, or one that merges with the next view."""
    reader = rw.sole_consumer(piece.node.outputs[0])
    return not piece.drops_axis or (reader is not None and reader.op_type in VIEWS)
