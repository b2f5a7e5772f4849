"""Reductions, matrix products, attention and recurrent layers."""

import functools
from collections.abc import Callable

import onnx_ir as ir

from graphopt.graph.shapes import arithmetic
from graphopt.graph.shapes.facts import Facts, Shape, as_elements
from graphopt.graph.shapes.operators.call import Call, Underivable, known, normalize_axis, rule
from graphopt.graph.shapes.operators.elementwise import broadcast_shapes, fitted
from graphopt.graph.shapes.size import Dim

_REDUCERS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "ReduceSum": lambda a, b: a + b,
    "ReduceProd": lambda a, b: a * b,
    "ReduceMax": arithmetic.maximum,
    "ReduceMin": arithmetic.minimum,
}


def _reduced(call: Call, axes: tuple[int, ...]) -> list[Dim]:
    source = call.shape(0)
    reduced = {normalize_axis(axis, len(source)) for axis in axes or range(len(source))}
    if call.attribute("keepdims", 1):
        return [1 if axis in reduced else dim for axis, dim in enumerate(source)]
    return [dim for axis, dim in enumerate(source) if axis not in reduced]


@rule(" ".join(_REDUCERS))
@rule("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSumSquare")
def reduce(call: Call) -> Facts:
    axes = call.ints(1, "axes") or ()
    if not axes and call.attribute("noop_with_empty_axes"):
        return call.result(call.input(0).shape)
    dims = _reduced(call, axes)
    elements, reducer = call.input(0).elements, _REDUCERS.get(call.node.op_type)
    items = [] if elements is None else list(elements.flat)
    if reducer is None or not items or None in items or any(dim != 1 for dim in dims):
        return call.result(dims)
    total = fitted(functools.reduce(reducer, items), known(call.input(0).dtype))
    return call.result(dims, as_elements([total], [1] * len(dims)))


@rule("ArgMax ArgMin")
def arg_reduce(call: Call) -> Facts:
    return call.result(_reduced(call, (call.attribute("axis", 0),)), dtype=ir.DataType.INT64)


def matmul_shape(left: Shape | None, right: Shape | None) -> Shape | None:
    if not left or not right:
        return None
    columns = right[-1:] if len(right) > 1 else ()
    return broadcast_shapes([left[:-2], right[:-2]]) + left[-2:-1] + columns


@rule("MatMul")
def matmul(call: Call) -> Facts:
    return call.result(matmul_shape(call.input(0).shape, call.input(1).shape))


@rule("MatMulInteger")
def matmul_integer(call: Call) -> Facts:
    return Facts(ir.DataType.INT32, matmul_shape(call.input(0).shape, call.input(1).shape))


@rule("QLinearMatMul")
def quantized_matmul(call: Call) -> Facts:
    return Facts(call.input(7).dtype, matmul_shape(call.input(0).shape, call.input(3).shape))


def gemm_shape(call: Call, right_index: int) -> list[Dim | None]:
    left, right = call.input(0).shape, call.input(right_index).shape
    rows = left[1 if call.attribute("transA") else 0] if left else None
    return [rows, right[0 if call.attribute("transB") else 1] if right else None]


@rule("Gemm")
@rule("FusedGemm", "com.microsoft")
def gemm(call: Call) -> Facts:
    if call.opset < 29:
        return call.result(gemm_shape(call, 1))
    left, right = call.shape(0), call.shape(1)  # from here on, the left may have any rank
    leading = (*left[:-2], left[-1]) if call.attribute("transA") and left[1:] else left[:-1]
    return call.result([*leading, right[0 if call.attribute("transB") else 1]])


@rule("Einsum")
def einsum(call: Call) -> Facts:
    operands, arrow, output = call.attribute("equation").replace(" ", "").partition("->")
    if not arrow:
        letters = sorted(name for name in operands if name.isalpha() and operands.count(name) == 1)
        output = "." + "".join(letters)
    lengths: dict[str, Shape] = {".": ()}
    for index, labels in enumerate(operands.replace("...", ".").split(",")):
        rest = call.shape(index)
        ellipsis_rank = len(rest) - len(labels) + 1
        for label in labels:
            count = ellipsis_rank if label == "." else 1
            lengths[label] = broadcast_shapes([lengths.get(label, ()), rest[:count]])
            rest = rest[count:]
    return call.result(dim for label in output.replace("...", ".") for dim in lengths[label])


@rule("Attention")
def attention(call: Call) -> list[Facts]:
    query, key, value = (
        _by_head(call, index, heads)
        for index, heads in enumerate(["q_num_heads", "kv_num_heads", "kv_num_heads"])
    )
    batch, heads, length, _ = query
    total = key[2] + (call.shape(4)[2] if call.has(4) else 0)
    is_packed = len(call.shape(0)) == 3
    return [
        call.result((batch, length, heads * value[3]) if is_packed else (*query[:3], value[3])),
        call.result([*key[:2], total, key[3]]),
        Facts(call.input(2).dtype, (*value[:2], total, value[3])),
        call.result([batch, heads, length, total]),
    ]


def _by_head(call: Call, index: int, attribute: str) -> Shape:
    """An input of Attention as batch, heads, length and head size."""
    shape = call.shape(index)
    if len(shape) == 4:
        return shape
    if len(shape) != 3:
        raise Underivable
    heads = known(call.attribute(attribute))
    return shape[0], heads, shape[1], shape[2] // heads


@rule("GRU LSTM RNN")
def recurrent(call: Call) -> list[Facts]:
    is_batch_first = bool(call.attribute("layout"))
    first, second, _ = call.input(0).shape or (call.fresh(), call.fresh(), 0)
    directions, _, width = call.shape(2)
    if is_batch_first:
        state = call.result([first, directions, width])
        return [call.result([first, second, directions, width]), state, state]
    state = call.result([directions, second, width])
    return [call.result([first, directions, second, width]), state, state]
