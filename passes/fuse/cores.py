"""What all fusions share: casts around a wider core, inner values, and small constants."""

import math
from collections.abc import Collection

import numpy as np

from graphopt import Array, DataType, Decline, Node, Rewriter, Value
from graphopt.toolkit import feeds_a_step

from ..common.axes import operand
from ..common.uses import readers

# Not float64: the fused operators take float32 attributes, and compute at that precision.
FUSED_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)


def is_widening(rw: Rewriter, node: Node | None) -> bool:
    if node is None or node.op_type != "Cast" or node.domain:
        return False
    before, after = rw.shapes.dtype(operand(node)), rw.shapes.dtype(node.outputs[0])
    return before in FUSED_TYPES and after in (before, DataType.FLOAT)


def before_widening(rw: Rewriter, value: Value) -> Value:
    """`value` as it was before any cast from half to single precision."""
    while (cast := value.producer()) is not None and is_widening(rw, cast):
        value = operand(cast)
    return value


def as_type(rw: Rewriter, value: Value, dtype: DataType) -> Value:
    return value if rw.dtype(value) == dtype else rw.op.Cast(value, to=int(dtype))


def stored(array: Array, dtype: DataType) -> Array:
    with np.errstate(over="ignore"):
        result = array.astype(dtype.numpy())
    if not np.isfinite(result).all():
        raise Decline(f"its constants do not fit {dtype.name.lower()}")
    return result


def inner_values(rw: Rewriter, result: Value, inputs: Collection[Value]) -> list[Value]:
    """The floating-point values that are computed on the way from `inputs` to `result`."""
    inner: dict[Value, None] = {}
    pending = [result]
    while pending:
        node = pending.pop().producer()
        for value in node.inputs if node else ():
            if value is None or value in inner or rw.tensor(value) is not None:
                continue
            is_input = value in inputs or before_widening(rw, value) in inputs
            if not is_input and rw.dtype(value).is_floating_point():
                inner[value] = None
                pending.append(value)
    return list(inner)


def obstacle(rw: Rewriter, result: Value, x: Value, *others: Value) -> str | None:
    """Why one node of `result`'s type cannot replace what lies between the inputs and `result`."""
    dtype = rw.dtype(result)
    inner = inner_values(rw, result, [x, *others])
    if dtype not in FUSED_TYPES:
        return f"the fused operator does not compute in {dtype.name.lower()}"
    if rw.dtype(x) not in (dtype, *(FUSED_TYPES if dtype == DataType.FLOAT else ())):
        return "the input is more precise than the result"
    if feeds_a_step(result):
        return "its last bit can decide a whole number"
    if any(rw.dtype(value) not in (dtype, DataType.FLOAT) for value in inner):
        return "an inner value has another precision"
    nodes = {value.producer() for value in [result, *inner]}
    if any(value.is_graph_output() or not nodes.issuperset(readers(value)) for value in inner):
        return "an inner value is used elsewhere"
    return None


def data_readers(value: Value) -> list[Node]:
    """The readers that need more of `value` than its shape."""
    return [node for node in readers(value) if not is_measurement(node, value)]


def is_measurement(node: Node, value: Value) -> bool:
    return node.op_type == "Shape" and not node.domain and node.graph is value.graph


def has_one_data_reader(value: Value) -> bool:
    return len(data_readers(value)) == 1 and not value.is_graph_output()


def other_operand(node: Node, value: Value) -> Value:
    return operand(node, 1 if node.inputs[0] is value else 0)


def next_node(rw: Rewriter, value: Value, *op_types: str) -> Node | None:
    """The only reader of `value`, if it is one of `op_types` and in the same graph."""
    node = rw.sole_consumer(value)
    if node is None or node.domain or node.graph is not value.graph:
        return None
    return node if node.op_type in op_types else None


def source_node(rw: Rewriter, value: Value, *op_types: str) -> Node | None:
    """Like `rw.producer`, but `value` may be a draft, which no check needs to include."""
    if value.graph is not None:
        return rw.producer(value, *op_types)
    node = value.producer()
    return node if node is not None and (not op_types or node.op_type in op_types) else None


def scaling(rw: Rewriter, node: Node) -> tuple[Value, float] | None:
    """The operand and the factor, if `node` multiplies by a positive, finite number."""
    if node.op_type not in ("Mul", "Div"):
        return None
    for position in (1, 0) if node.op_type == "Mul" else (1,):
        number, value = scalar(rw, node.inputs[position]), operand(node, 1 - position)
        keeps_shape = rw.shapes.shape(value) == rw.shapes.shape(node.outputs[0])
        if number is not None and 0 < number < math.inf and keeps_shape:
            return value, number if node.op_type == "Mul" else 1 / number
    return None


def filling_of(rw: Rewriter, constant_of_shape: Node) -> float:
    number = rw.attribute(constant_of_shape, "value")
    return 0.0 if number is None else float(number.numpy().item())


def scalar(rw: Rewriter, value: Value | None) -> float | None:
    """The number in a constant of one element, or None."""
    tensor = rw.tensor(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None
