"""Work that a look-up in a constant table can do."""

import numpy as np

from graphopt import (
    Array,
    DataType,
    Decline,
    Node,
    Replacement,
    Rewriter,
    Value,
    const,
    op,
    rule,
    value,
)
from graphopt.toolkit import BROADCASTING, UNARY, operand

from ...common.uses import own, readers

_ELEMENTWISE = tuple(name for name in (*UNARY, *BROADCASTING) if name != "Cast")
_MAX_TABLE_BYTES = 1 << 20


_INDEX = value("x", shape=(..., 1), dtype=(DataType.INT32, DataType.INT64))
_ONE_HOT = op.Cast(op.Equal(_INDEX, const("classes", shape=(..., "count"))))


@rule(op.MatMul(_ONE_HOT, own(const("table", shape=("count", "_")))), exclusive=True)
def one_hot_product_to_gather(
    rw: Rewriter, x: Value, classes: Array, count: int, table: Array
) -> Replacement:
    """An index outside the table matches no class. It is clipped to a last row of zeros."""
    if rw.opset < 12:
        return Decline("before opset 12, Clip takes no integers")
    if classes.ravel().tolist() != list(range(count)) or classes.ndim > rw.rank(x):
        return Decline("it is not a one-hot encoding")
    if not np.isfinite(table).all():
        return Decline("a row that is not picked would still give NaN")
    index = rw.op.Squeeze(x, axes=[-1])
    if rw.dtype(x) == DataType.INT32:
        index = rw.op.Clip(index, min=-1, max=count)
    else:  # ONNX Runtime's Clip misreads an int64 that is beyond the range of int32.
        clipped = rw.op.Clip(rw.op.Cast(index, to=DataType.DOUBLE), min=-1, max=count)
        index = rw.op.Cast(clipped, to=DataType.INT64)
    return rw.op.Gather(np.pad(table, [(0, 1), (0, 0)]), index)


@rule(op.Gather(value("table", own(const())), "index", name="gather", axis=0))
def apply_to_table(rw: Rewriter, table: Value, index: Value, gather: Node) -> Replacement:
    """Elementwise work on the rows of a small table is done once, on the table."""
    tensor = rw.tensor(table)
    if tensor is None or tensor.nbytes > _MAX_TABLE_BYTES:
        return None
    if rw.tensor(index) is not None or not tensor.dtype.is_floating_point():
        return None
    on_tables = {gather.outputs[0]: table}
    pending = readers(gather.outputs[0])
    while pending:
        node = pending.pop()
        if node.outputs[0] not in on_tables and (copy := _on_table(rw, node, on_tables, gather)):
            on_tables[node.outputs[0]] = copy
            pending += readers(node.outputs[0])
    results = [each for each in on_tables if _is_read_outside(each, on_tables)]
    if len(results) != 1 or results[0] is gather.outputs[0]:
        return Decline("more than one table would be needed")
    (new_table,) = rw.evaluate([on_tables[results[0]]])
    return {results[0]: rw.op.Gather(new_table, index)}


def _on_table(
    rw: Rewriter, node: Node, on_tables: dict[Value, Value], gather: Node
) -> Value | None:
    """Draft `node` on tables, if its other operands are constants that treat all rows alike."""
    if node.graph is not rw.graph or not rw.producer(node.outputs[0], *_ELEMENTWISE):
        return None
    if rw.shapes.shape(node.outputs[0]) != rw.shape(gather.outputs[0]):
        return None
    row_rank = rw.rank(operand(gather)) - 1
    inputs: list[Value | Array | None] = []
    for each in node.inputs:
        if each is None or each in on_tables:
            inputs.append(None if each is None else on_tables[each])
            continue
        if (tensor := rw.tensor(each)) is None:
            return None
        shape = tensor.shape.numpy()
        row_shape = shape[max(len(shape) - row_rank, 0) :]
        if np.prod(row_shape) != tensor.size:
            return None
        inputs.append(tensor.numpy().reshape(row_shape))
    return rw.copy(node, *inputs).outputs[0]


def _is_read_outside(x: Value, on_tables: dict[Value, Value]) -> bool:
    return x.is_graph_output() or any(node.outputs[0] not in on_tables for node in readers(x))
