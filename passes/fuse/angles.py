"""Tables of cosines and sines that hold every angle twice, rebuilt to hold it once."""

import numpy as np

from graphopt import Decline, Node, Rewriter, Value, analysis
from graphopt.toolkit import BROADCASTING, UNARY, VIEWS, axis_of, operand, perm_of, sliced_axes

from ..common.reshaping import Shape, expanded, reshaped


def halved(rw: Rewriter, table: Value, interleaved: bool) -> Value:
    """Half of the last axis of `table`. Declines unless the other half is sure to be the same.

    If `interleaved`, the halves are the even and the odd entries.
    """
    if (half := _half(rw, table, interleaved)) is None:
        raise Decline("the two features of a pair may get different angles")
    return half


@analysis(otherwise=None)
def _half(rw: Rewriter, table: Value, node: Node | None, interleaved: bool) -> Value | None:
    *leading, width = rw.shape(table) or (1,)
    if width == 1:
        return table
    if (array := rw.constant(table)) is not None:
        size = array.shape[-1]
        end, step, second = (size, 2, 1) if interleaved else (size // 2, 1, size // 2)
        is_doubled = np.array_equal(array[..., :end:step], array[..., second::step])
        return rw.op.Slice(table, [0], [end], [-1], [step]) if is_doubled else None
    if node is None:
        return None
    if _doubles(rw, node) and (not interleaved or width == 2):
        return operand(node)
    if node.op_type in (*UNARY, *BROADCASTING):
        return rw.copy(node, *(v and halved(rw, v, interleaved) for v in node.inputs)).outputs[0]
    if _keeps_doubling(rw, node, interleaved):
        return _moved(rw, node, halved(rw, operand(node), interleaved), (*leading, width // 2))
    return None


def _doubles(rw: Rewriter, node: Node) -> bool:
    if node.op_type not in ("Concat", "Tile", "Expand"):
        return False
    *leading, width = rw.shape(operand(node)) or (1,)
    is_twice = rw.shape(node.outputs[0]) == (*leading, 2 * width)
    return is_twice and (node.op_type != "Concat" or len(set(node.inputs)) == 1)


def _keeps_doubling(rw: Rewriter, node: Node, interleaved: bool) -> bool:
    if node.op_type not in (*VIEWS, "Expand", "Tile", "Transpose", "Slice", "Gather"):
        return False
    before, last = rw.shape(operand(node)), rw.rank(operand(node)) - 1
    if node.op_type == "Transpose":
        return perm_of(rw, node)[-1] == last
    if node.op_type == "Slice":
        return last not in sliced_axes(rw, node)
    if node.op_type == "Gather":
        return axis_of(rw, node) != last
    flattens_pairs = interleaved and node.op_type in VIEWS and before[-1:] == (2,)
    return flattens_pairs or before[-1:] == rw.shape(node.outputs[0])[-1:]


def _moved(rw: Rewriter, node: Node, half: Value, shape: Shape) -> Value:
    """What `node` does to a table, done to half of it."""
    if node.op_type in VIEWS:
        return reshaped(rw, half, shape, node.outputs)
    if node.op_type == "Expand":
        return expanded(rw, half, shape, node.outputs)
    return rw.copy(node, half).outputs[0]
