"""The multiply-adds of convolutions and matrix products, which is most of a network's work."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from graphopt.base.spelling import operator_name
from graphopt.files import walk
from graphopt.graph.axes.settings import operand
from graphopt.graph.decline import Decline
from graphopt.graph.reader import Reader
from graphopt.graph.shapes import Dim, Shapes

Shape = tuple[Dim, ...]

_IMAGE_SIDE, _LENGTH = 224, 128


@dataclass(frozen=True)
class Cost:
    """`assumed` has the sizes that were left open. A body or function counts once."""

    multiply_adds: dict[str, int]
    assumed: dict[str, int]
    uncounted_nodes: int


def arithmetic_cost(model: ir.Model) -> Cost:
    reader = Reader(model, Shapes(model))
    formulas = []
    uncounted = 0
    for node in walk.all_nodes(model):
        operator = operator_name(node.domain, node.op_type)
        if operator in _FORMULAS:
            try:
                formulas.append((operator, _FORMULAS[operator](reader, node)))
            except Decline:
                uncounted += 1
    sizes = _usual_sizes(model, reader.shapes)
    totals: Counter[str] = Counter()
    for operator, formula in formulas:
        if (count := _evaluated(formula, sizes)) is None:
            uncounted += 1
        else:
            totals[operator] += count
    labels = _labels(model, reader.shapes)
    assumed = {labels.get(name, name): size for name, size in sizes.items()}
    return Cost(dict(totals.most_common()), assumed, uncounted)


def _labels(model: ir.Model, shapes: Shapes) -> dict[str, str]:
    """`input[axis]` for each open size that the model does not name."""
    return {
        str(size): f"{value.name}[{axis}]"
        for value in model.graph.inputs
        for axis, size in enumerate(shapes.shape(value) or ())
        if str(size).startswith("?")
    }


def _usual_sizes(model: ir.Model, shapes: Shapes) -> dict[str, int]:
    """A batch of one, and a common image side or sequence length for every other open size."""
    sizes: dict[str, int] = {}
    for shape in (shapes.shape(value) or () for value in model.graph.inputs):
        for axis, size in enumerate(shape):
            usual = 1 if axis == 0 else _IMAGE_SIDE if len(shape) == 4 else _LENGTH
            for name in () if isinstance(size, int) else sorted(size.symbols):
                sizes.setdefault(name, max(usual, shapes.minimum(name)))
    return sizes


def _evaluated(factors: Shape, sizes: Mapping[str, int]) -> int | None:
    try:
        return math.prod(f if isinstance(f, int) else max(0, f.evaluate(sizes)) for f in factors)
    except (KeyError, ZeroDivisionError):
        return None


def _input(reader: Reader, node: ir.Node, position: int) -> Shape:
    return reader.shape(operand(node, position))


def _convolution(weight_at: int) -> Callable[[Reader, ir.Node], Shape]:
    return lambda reader, node: reader.shape(node.outputs[0]) + _input(reader, node, weight_at)[1:]


def _transposed_convolution(reader: Reader, node: ir.Node) -> Shape:
    return _input(reader, node, 0) + _input(reader, node, 1)[1:]


def _product(reader: Reader, node: ir.Node) -> Shape:
    left = _input(reader, node, 0)
    inner = left[-2:-1] if reader.attribute(node, "transA") else left[-1:]
    return reader.shape(node.outputs[0]) + inner


def _attention(reader: Reader, node: ir.Node) -> Shape:
    """Queries with keys and weights with values, leaving out a cache."""
    return 2, *_input(reader, node, 0), *_input(reader, node, 1)[-2:-1]


_FORMULAS: dict[str, Callable[[Reader, ir.Node], Shape]] = {
    "Attention": _attention,
    "Conv": _convolution(1),
    "ConvInteger": _convolution(1),
    "ConvTranspose": _transposed_convolution,
    "com.microsoft::FusedConv": _convolution(1),
    "Gemm": _product,
    "MatMul": _product,
    "MatMulInteger": _product,
    "com.microsoft::MultiHeadAttention": _attention,
    "com.microsoft::NhwcConv": _convolution(1),
    "QLinearConv": _convolution(3),
    "QLinearMatMul": _product,
}
