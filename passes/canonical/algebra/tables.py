"""Work that a look-up in a constant table can do."""

import numpy as np

from graphopt import Array, DataType, Decline, Node, Replacement, Rewriter, Value, const, op, rule
from graphopt.toolkit import BROADCASTING, UNARY

from ...common.axes import operand
from ...common.uses import is_free_to_change, readers, require_unshared

_ELEMENTWISE = tuple(name for name in (*UNARY, *BROADCASTING) if name != "Cast")
_MAX_TABLE_BYTES = 1 << 20


@rule(
    op.MatMul(
        op.Cast(op.Equal("x", const("classes"), name="equal"), name="cast"),
        const("table"),
        name="product",
    )
)
def one_hot_product_to_gather(
    rw: Rewriter, x: Value, classes: Array, table: Array, equal: Node, cast: Node, product: Node
) -> Replacement:
    """An index outside the table matches no class. It is clipped to a last row of zeros."""
    require_unshared(rw, equal, cast)
    count = len(table)
    if rw.opset < 12 or rw.dtype(x) not in (DataType.INT32, DataType.INT64) or table.ndim != 2:
        return None
    is_count_up = classes.shape[-1:] == (count,) and classes.ravel().tolist() == list(range(count))
    if not is_count_up or rw.shape(x)[-1:] != (1,) or classes.ndim > rw.rank(x):
        return Decline("it is not a one-hot encoding")
    if not (is_free_to_change(rw, operand(product, 1)) and np.isfinite(table).all()):
        return Decline("the table is shared, or a row that is not picked would still give NaN")
    index = rw.op.Squeeze(x, axes=[-1])
    if rw.dtype(x) == DataType.INT32:
        index = rw.op.Clip(index, min=-1, max=count)
    else:  # ONNX Runtime's Clip misreads an int64 that is beyond the range of int32.
        clipped = rw.op.Clip(rw.op.Cast(index, to=DataType.DOUBLE), min=-1, max=count)
        index = rw.op.Cast(clipped, to=DataType.INT64)
    return rw.op.Gather(np.pad(table, [(0, 1), (0, 0)]), index)


@rule(op.Gather("table", "index", name="gather", axis=0))
def apply_to_table(rw: Rewriter, table: Value, index: Value, gather: Node) -> Replacement:
    """Elementwise work on the rows of a small table is done once, on the table."""
    tensor = rw.tensor(table)
    if tensor is None or tensor.nbytes > _MAX_TABLE_BYTES or not is_free_to_change(rw, table):
        return None
    if rw.tensor(index) is not None or not tensor.dtype.is_floating_point():
        return None
    twins = {gather.outputs[0]: table}
    pending = readers(gather.outputs[0])
    while pending:
        node = pending.pop()
        if node.outputs[0] not in twins and (twin := _on_table(rw, node, twins, gather)):
            twins[node.outputs[0]] = twin
            pending += readers(node.outputs[0])
    results = [value for value in twins if _is_read_outside(value, twins)]
    if len(results) != 1 or results[0] is gather.outputs[0]:
        return Decline("more than one table would be needed")
    (new_table,) = rw.evaluate([twins[results[0]]])
    return {results[0]: rw.op.Gather(new_table, index)}


def _on_table(rw: Rewriter, node: Node, twins: dict[Value, Value], gather: Node) -> Value | None:
    """Draft `node` on tables, if its other operands are constants that treat all rows alike."""
    if node.graph is not rw.graph or not rw.producer(node.outputs[0], *_ELEMENTWISE):
        return None
    if rw.shapes.shape(node.outputs[0]) != rw.shape(gather.outputs[0]):
        return None
    row_rank = rw.rank(operand(gather)) - 1
    inputs: list[Value | Array | None] = []
    for value in node.inputs:
        if value is None or value in twins:
            inputs.append(None if value is None else twins[value])
            continue
        if (tensor := rw.tensor(value)) is None:
            return None
        shape = tensor.shape.numpy()
        row_shape = shape[max(len(shape) - row_rank, 0) :]
        if np.prod(row_shape) != tensor.size:
            return None
        inputs.append(tensor.numpy().reshape(row_shape))
    return rw.copy(node, *inputs).outputs[0]


def _is_read_outside(value: Value, twins: dict[Value, Value]) -> bool:
    return value.is_graph_output() or any(node.outputs[0] not in twins for node in readers(value))
