"""What all fusions share: casts around a wider core, inner values, and small constants."""

import math
from collections.abc import Collection, Iterable

import numpy as np

from graphopt import (
    Array,
    DataType,
    Decline,
    Dim,
    Node,
    Rewriter,
    Value,
    constraint,
    extractor,
    op,
    scalar,
    value,
)
from graphopt.toolkit import feeds_a_step, upstream

from ..common.uses import readers

# Not float64: the fused operators take float32 attributes, and compute at that precision.
FUSED_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)


@extractor(value("y", op.Cast("x")))
def _widening(rw: Rewriter, x: Value, y: Value) -> Value | None:
    before, after = rw.shapes.dtype(x), rw.shapes.dtype(y)
    return x if before in FUSED_TYPES and after in (before, DataType.FLOAT) else None


WIDENING = _widening()
RECTIFIED = op.Relu("x") | op.Max("x", 0) | op.Clip("x", 0)


@extractor(value("y", op.Mul("x", scalar("k")) | op.Div("x", scalar("d"))), operands=["x"])
def scaled(rw: Rewriter, x: Value, y: Value, k: float | None, d: float | None) -> float | None:
    """The factor, if it is a positive, finite number."""
    factor = 1 / d if d else k or 0
    return factor if 0 < factor < math.inf and rw.shapes.shape(x) == rw.shapes.shape(y) else None


@constraint("an operand is constant")
def computed(rw: Rewriter, operand: Value) -> bool:
    return rw.tensor(operand) is None


def before_widening(rw: Rewriter, wide: Value) -> Value:
    """`wide` as it was before any cast from half to single precision."""
    while narrow := _widening.of(rw, wide):
        wide = narrow
    return wide


def as_type(rw: Rewriter, x: Value, dtype: DataType) -> Value:
    return x if rw.dtype(x) == dtype else rw.op.Cast(x, to=int(dtype))


def stored(array: Array, dtype: DataType) -> Array:
    with np.errstate(over="ignore"):
        result = array.astype(dtype.numpy())
    if not np.isfinite(result).all():
        raise Decline(f"its constants do not fit {dtype.name.lower()}")
    return result


def nodes_between(rw: Rewriter, inputs: Collection[Value], result: Value) -> list[Node]:
    """The nodes that compute floats on the way from `inputs` to `result`, in order."""

    def is_inner(each: Value) -> bool:
        is_input = each in inputs or before_widening(rw, each) in inputs
        return not is_input and rw.tensor(each) is None and rw.dtype(each).is_floating_point()

    return upstream([result], is_inner)[0]


def obstacle(rw: Rewriter, result: Value, x: Value, *others: Value) -> str | None:
    """Why one node of `result`'s type cannot replace what lies between the inputs and `result`."""
    dtype = rw.dtype(result)
    nodes = nodes_between(rw, [x, *others], result)
    inner = [node.outputs[0] for node in nodes[:-1]]
    if dtype not in FUSED_TYPES:
        return f"the fused operator does not compute in {dtype.name.lower()}"
    if rw.dtype(x) not in (dtype, *(FUSED_TYPES if dtype == DataType.FLOAT else ())):
        return "the input is more precise than the result"
    if feeds_a_step(result):
        return "its last bit can decide a whole number"
    if any(rw.dtype(each) not in (dtype, DataType.FLOAT) for each in inner):
        return "an inner value has another precision"
    return None if rw.are_used_only_by(inner, set(nodes)) else "an inner value is used elsewhere"


def require_elements(rw: Rewriter, sizes: Iterable[Dim]) -> None:
    if any(rw.shapes.may_be_empty(size, rw.graph) for size in sizes):
        raise Decline("an axis may be empty, which the fused kernel refuses")


def measurements(x: Value) -> list[Node]:
    """The readers that need only the shape of `x`."""
    return [n for n in readers(x) if n.op_type == "Shape" and not n.domain and n.graph is x.graph]


def data_readers(x: Value) -> int:
    """How many readers need more of `x` than its shape, the caller of its graph among them."""
    return len(readers(x)) - len(measurements(x)) + x.is_graph_output()


def filling_of(rw: Rewriter, constant_of_shape: Node) -> float:
    number = rw.attribute(constant_of_shape, "value")
    return 0.0 if number is None else float(number.numpy().item())
