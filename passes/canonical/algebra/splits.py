"""Sibling Slices and Gathers that between them take all of an axis, as one Split."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from graphopt import Decline, Node, Replacement, Rewriter, Value, graph_rule
from graphopt.toolkit import VIEWS

from ...common.axes import axis_of, operand
from ...common.uses import require_data
from .slices import single_window


class _Piece(NamedTuple):
    node: Node
    window: range
    drops_axis: bool = False


@graph_rule
def siblings_to_split(rw: Rewriter) -> Iterator[Replacement]:
    families: dict[tuple[Value, int], list[_Piece]] = defaultdict(list)
    for node in rw.graph:
        if node.op_type in ("Slice", "Gather") and not node.domain:
            with contextlib.suppress(Decline):
                require_data(rw, operand(node))
                axis, piece = _slice(rw, node) if node.op_type == "Slice" else _gather(rw, node)
                families[operand(node), axis].append(piece)
    for (_, axis), pieces in families.items():
        try:
            yield _split(rw, axis, pieces)
        except Decline as reason:
            yield reason


def _slice(rw: Rewriter, node: Node) -> tuple[int, _Piece]:
    axis, window = single_window(rw, node)
    return axis, _Piece(node, window)


def _gather(rw: Rewriter, node: Node) -> tuple[int, _Piece]:
    axis, indices = axis_of(rw, node), rw.tensor(node.inputs[1])
    if indices is None or len(indices.shape) > 1 or not indices.size:
        raise Decline("its indices are not a constant list")
    if not isinstance(size := rw.shape(operand(node))[axis], int):
        raise Decline("the size of its axis is not known")
    taken = [index + size if index < 0 else index for index in indices.numpy().ravel().tolist()]
    window = range(taken[0], taken[0] + len(taken))
    if taken != list(window):
        raise Decline("its indices are not one run")
    return axis, _Piece(node, window, drops_axis=len(indices.shape) == 0)


def _split(rw: Rewriter, axis: int, pieces: list[_Piece]) -> Replacement:
    # An earlier Split may have taken the place of the source, so it is read only now.
    x = operand(pieces[0].node)
    tiling = _tiling(pieces)
    if len(tiling) < 2 or tiling[-1].window.stop != rw.shape(x)[axis]:
        return None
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
