"""The layers that hold weights, seen alike as filters over channels."""

import math
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from graphopt import Array, DataType, Decline, Node, Rewriter, Value
from graphopt.toolkit import operands, optional_operand

from ..common.naming import operator_of
from ..common.uses import readers

# A value, and the axis of its channels.
Site: TypeAlias = tuple[Value, int]

_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather")
# These have weights too, which can only be stored with fewer bits.
_WITH_STORED_WEIGHTS = ("Einsum", "GRU", "LSTM", "RNN", "com.microsoft::Attention")
_NO_WEIGHTS = {("Gemm", 2), ("Gather", 1)}
_TYPES = (DataType.FLOAT, DataType.FLOAT16)
_PASSING = ("Cast", "Transpose")
_INTEGER_KERNELS = (
    "GatherBlockQuantized",
    "ConvInteger",
    "DynamicQuantize",
    "MatMulInteger",
    "MatMulNBits",
    "QAttention",
    "QGemm",
    "QLinear",
)
# A Gather from anything smaller is more likely an exact look-up than an embedding.
_LEAST_TABLE_SIZE, _LEAST_TABLE_WIDTH = 1024, 16


@dataclass(frozen=True, eq=False)
class Layer:
    """A node with a constant weight.

    output: the value that it computes, after the bias where a separate Add holds that.
    bias: one number for each filter.
    addend: a Gemm's third operand, where that is no such bias.
    dtype: the type that it computes in.
    stored: the weight's own shape and the axis that is summed over, if only the weight is replaced.
        It is then seen as a table, with a row for each sum.
    head: for a table, the product that it is tied to, if it is to read that one's levels.
    """

    node: Node
    x: Value
    weight: Value
    shape: tuple[int, ...]
    output: Value
    bias: Array | None = None
    addend: Value | None = None
    groups: int = 1
    transposed: bool = False
    factor: float = 1.0
    dtype: DataType = DataType.FLOAT
    stored: tuple[tuple[int, ...], int] | None = None
    head: "Layer | None" = None

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv" and not self.stored

    @property
    def is_product(self) -> bool:
        return self.node.op_type in ("Gemm", "MatMul") and not self.stored

    @property
    def is_table(self) -> bool:
        return self.node.op_type == "Gather" or self.stored is not None

    @property
    def site(self) -> Site:
        return self.x, -1 if self.is_product else 1

    @property
    def filter_axis(self) -> int:
        """The axis of the written weight along which the filters lie."""
        return 0 if self.is_conv or self.is_table else 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def filter_count(self) -> int:
        return self.shape[self.filter_axis]

    @property
    def taps(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def is_depthwise(self) -> bool:
        return self.is_conv and self.groups > 1 and self.shape[:2] == (self.groups, 1)

    @property
    def kin(self) -> Hashable:
        """The same for products with one weight, as in the branches of a merged decoder. They are
        fitted together, so that it is stored once."""
        return (self.weight, self.transposed, self.factor) if self.is_product else self

    @property
    def shares_weight(self) -> bool:
        """Whether another Conv stores the same levels, if neither is fitted to its input."""
        return self.is_conv and sum(node.op_type == "Conv" for node in readers(self.weight)) > 1

    def filters(self, rw: Rewriter) -> Array:
        """The weight as [group, filter in the group, channel in the group, tap]."""
        weight = np.asarray(rw.constant(self.weight), np.float32)
        if self.stored:
            weight = np.moveaxis(weight, self.stored[1], -1).reshape(self.shape)
        weight = weight.T if self.transposed else weight
        weight = weight if self.factor == 1 else weight * np.float32(self.factor)
        by_filter = np.moveaxis(weight, self.filter_axis, 0)
        return np.reshape(by_filter, (self.groups, -1, by_filter.shape[1], self.taps))

    def as_weight(self, filters: Array) -> Array:
        """The inverse of `filters`, less any transposition and factor."""
        rest = self.shape[: self.filter_axis] + self.shape[self.filter_axis + 1 :]
        return np.ascontiguousarray(np.moveaxis(filters.reshape(-1, *rest), 0, self.filter_axis))


def as_stored(rw: Rewriter, layer: Layer, rows: Value) -> Value:
    """A weight in its own shape, from the table that it was seen as."""
    assert layer.stored is not None
    shape, axis = layer.stored
    moved = [*shape[:axis], *shape[axis + 1 :], shape[axis]]
    weight = rows if len(shape) == 2 else rw.op.Reshape(rows, moved)
    perm = [*range(axis), len(shape) - 1, *range(axis, len(shape) - 1)]
    return weight if axis == len(shape) - 1 else rw.op.Transpose(weight, perm=perm)


def find_layers(rw: Rewriter) -> tuple[list[Layer], dict[Node, str]]:
    """The layers of the model in order, and why other nodes with weights are none."""
    layers, reasons = [], {}
    taken: set[Value] = set()
    own = set(rw.model.graph.all_nodes())
    for node in _weighted_nodes(rw):
        if node not in own or rw.is_kept(node):
            reasons[node] = "--keep names it" if node in own else "it is inside a local function"
            continue
        if not rw.calibration.reaches(node):
            reasons[node] = "no sample reaches it"
            continue
        try:
            layers.append(replace(_layer(rw, node), dtype=rw.dtype(node.outputs[0])))
        except Decline as decline:
            stored = list(_stored_weights(rw, node))
            layers += [layer for layer in stored if layer.weight not in taken]
            taken.update(layer.weight for layer in stored)
            if not stored:
                reasons[node] = decline.reason
    return layers, reasons


def _stored_weights(rw: Rewriter, node: Node) -> Iterator[Layer]:
    """The large weights of a node for which there is no integer kernel."""
    for position, operand in enumerate(node.inputs[:3]):
        if operand is None or (node.op_type, position) in _NO_WEIGHTS:
            continue
        with suppress(Decline):
            shape = _weight_shape(rw, weight := _uncast(rw, operand))
            is_free = not (weight.is_graph_output() or any(map(rw.is_kept, readers(weight))))
            if len(shape) > 1 and math.prod(shape) >= _LEAST_TABLE_SIZE and is_free:
                sums_rows = position == 1 and node.op_type in ("Attention", "MatMul")
                axis = len(shape) - 1 - sums_rows
                table = math.prod(shape) // shape[axis], shape[axis]
                dtype = rw.dtype(weight)
                yield Layer(node, weight, weight, table, weight, dtype=dtype, stored=(shape, axis))


def frees_weight(layer: Layer, nodes: Collection[Node]) -> bool:
    """Whether quantizing the layers at `nodes` leaves the float weight of `layer` unused."""
    values = [] if layer.stored else [layer.weight]
    for value in values:
        values += [node.outputs[0] for node in readers(value) if node.op_type in _PASSING]
        others = [
            node for node in readers(value) if node not in nodes and node.op_type not in _PASSING
        ]
        if others or value.is_graph_output():
            return False
    return True


def is_quantized(rw: Rewriter) -> bool:
    """Whether the model already has integer kernels, or weights in a quantized form."""
    return any(
        node.op_type.startswith(_INTEGER_KERNELS) or _reads_quantized_weight(rw, node)
        for node in all_nodes(rw)
    )


def _reads_quantized_weight(rw: Rewriter, node: Node) -> bool:
    if node.op_type not in ("Cast", "DequantizeLinear", "QuantizeLinear"):
        return False
    gather = rw.producer(node.inputs[0], "Gather")
    tensor = rw.tensor((gather or node).inputs[0])
    if tensor is None or len(tensor.shape) < 2:
        return False
    return node.op_type != "Cast" or tensor.dtype == DataType.INT8


def all_nodes(rw: Rewriter) -> Iterator[Node]:
    yield from rw.model.graph.all_nodes()
    for function in rw.model.functions.values():
        yield from function.all_nodes()


def _weighted_nodes(rw: Rewriter) -> Iterator[Node]:
    for node in all_nodes(rw):
        if operator_of(node) not in (*_OPERATORS, *_WITH_STORED_WEIGHTS):
            continue
        if node.op_type == "Gather":
            is_weighted = _reads_embedding(rw, node)
        else:
            factors = [_behind(rw, value)[0] for value in node.inputs[:2] if value is not None]
            is_weighted = "Conv" in node.op_type or any(
                value.is_initializer() or rw.tensor(value) is not None for value in factors
            )
        if is_weighted:
            yield node


def _behind(rw: Rewriter, value: Value) -> tuple[Value, bool]:
    """The constant behind any Casts and a Transpose, and whether there is such a Transpose."""
    value = _uncast(rw, value)
    node = value.producer()
    if node is not None and node.op_type == "Transpose":
        matrix = _uncast(rw, next(filter(None, node.inputs)))
        is_matrix = rw.tensor(matrix) is not None and rw.rank(matrix) == 2
        if is_matrix and rw.attribute(node, "perm") != (0, 1):
            return matrix, True
    return value, False


def _uncast(rw: Rewriter, value: Value) -> Value:
    """What `value` is a Cast of, if that is a float constant or its transpose."""
    node = value.producer()
    if node is None or node.op_type != "Cast" or (source := node.inputs[0]) is None:
        return value
    is_float = rw.shapes.dtype(source) in _TYPES and rw.shapes.dtype(value) in _TYPES
    return source if is_float and rw.tensor(_behind(rw, source)[0]) is not None else value


def _reads_embedding(rw: Rewriter, gather: Node) -> bool:
    table = rw.tensor(_uncast(rw, next(filter(None, gather.inputs))))
    if table is None or not table.dtype.is_floating_point() or len(table.shape) < 2:
        return False
    return table.size >= _LEAST_TABLE_SIZE and table.shape.numpy()[-1] >= _LEAST_TABLE_WIDTH


def _layer(rw: Rewriter, node: Node) -> Layer:
    if operator_of(node) not in _OPERATORS:
        raise Decline("its weights are small")
    x, weight = operands(node)[1::-1] if node.op_type == "Gather" else operands(node)[:2]
    output = node.outputs[0]
    if node.op_type == "MatMul":
        return _mat_mul(rw, node, x, weight)
    shape = _weight_shape(rw, weight := _uncast(rw, weight))
    if node.op_type == "Gather":
        if rw.attribute(node, "axis") % 2 or len(shape) != 2:
            raise Decline("it does not gather the rows of a matrix")
        return Layer(node, x, weight, shape, output)
    if node.op_type == "Gemm":
        return _gemm(rw, node, x, weight, shape)
    if node.op_type == "ConvTranspose":
        return Layer(node, x, weight, shape, output)
    bias = rw.constant(third := optional_operand(node, 2))
    if third is not None and (bias is None or not np.isfinite(bias).all()):
        raise Decline("its bias is not a finite constant")
    return Layer(node, x, weight, shape, output, bias, groups=rw.attribute(node, "group"))


def _weight_shape(rw: Rewriter, weight: Value) -> tuple[int, ...]:
    if (tensor := rw.tensor(weight)) is None:
        raise Decline("its second operand is not a constant")
    if tensor.dtype not in _TYPES:
        raise Decline(f"it computes in {tensor.dtype.name.lower()}, not float32 or float16")
    if not tensor.size or not np.isfinite(tensor.numpy()).all():
        raise Decline("its weight is empty or not finite")
    return tuple(tensor.shape.numpy())


def _gemm(rw: Rewriter, node: Node, x: Value, weight: Value, shape: tuple[int, ...]) -> Layer:
    if rw.attribute(node, "transA"):
        raise Decline("its input is transposed")
    transposed = bool(rw.attribute(node, "transB"))
    shape = shape[::-1] if transposed else shape
    third, beta = optional_operand(node, 2), rw.attribute(node, "beta")
    bias = _per_filter(rw.constant(third), shape[1])
    addend = third if bias is None else None
    if addend is not None and beta != 1:
        raise Decline("it scales a third operand that is no bias")
    bias = None if bias is None else bias * np.float32(beta)
    factor = rw.attribute(node, "alpha")
    return Layer(
        node, x, weight, shape, node.outputs[0], bias, addend, transposed=transposed, factor=factor
    )


def _mat_mul(rw: Rewriter, node: Node, x: Value, operand: Value) -> Layer:
    weight, transposed = _behind(rw, operand)
    shape = _weight_shape(rw, weight)
    if len(shape) != 2:
        raise Decline("its weight is not a matrix")
    shape, output = shape[::-1] if transposed else shape, node.outputs[0]
    if (add := follower(rw, output, "Add")) is not None:
        added = rw.constant(add.inputs[add.inputs[0] is output])
        keeps_rank = added is not None and added.ndim <= len(rw.shapes.shape(output) or (1,))
        if keeps_rank and shape[1] > 1 and (bias := _per_filter(added, shape[1])) is not None:
            return Layer(node, x, weight, shape, add.outputs[0], bias, transposed=transposed)
    return Layer(node, x, weight, shape, output, transposed=transposed)


def follower(rw: Rewriter, value: Value, *op_types: str) -> Node | None:
    """The one reader of `value`, if it is one of `op_types` and may be absorbed."""
    node = rw.sole_consumer(value)
    if node is None or node.domain or node.op_type not in op_types:
        return None
    return node if node.graph is value.graph and not rw.is_kept(node) else None


def _per_filter(added: Array | None, filters: int) -> Array | None:
    if added is None or math.prod(added.shape[:-1]) != 1 or not np.isfinite(added).all():
        return None
    return np.broadcast_to(added.reshape(-1), filters).copy()
