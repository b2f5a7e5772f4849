"""The sizes at which the nodes of both sides do something else than at others."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import onnx_ir as ir

from graphopt.check.claim import Side
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import Structure, nested
from graphopt.graph.operators import FLOATS, MOVES, REDUCTIONS
from graphopt.graph.shapes import Shapes, Size
from graphopt.graph.shapes.size import evaluate

_LARGEST_SIZE = 1 << 17
# Their integers are axes or whole shapes, and no place at which a size is treated otherwise.
_WITHOUT_MARKS = frozenset("Concat Expand Reshape Squeeze Unsqueeze".split()).union(REDUCTIONS)
_LAST_EXACT_SIZES: dict[ir.DataType | None, int] = {
    **dict.fromkeys((ir.DataType.BFLOAT16, ir.DataType.INT8, ir.DataType.UINT8), 1 << 8),
    **dict.fromkeys((ir.DataType.INT16, ir.DataType.UINT16), 1 << 16),
    ir.DataType.FLOAT16: 1 << 11,
}
_SPATIAL = (
    *("Conv", "ConvTranspose", "Pool", "Pad", "Resize"),
    *("GroupNorm", "GroupNormalization", "InstanceNormalization"),
)
_SIZE_ATTRIBUTES = ("starts", "ends", "kernel_shape", "strides", "split", "pads")


def size_marks(sides: Sequence[Side], symbols: Sequence[str]) -> dict[str, set[int]]:
    """For each symbol, its sizes at which some length reaches an integer that a node holds."""
    meetings: set[tuple[Size, int]] = set()
    structure = Structure(value for side in sides for value in side.inputs.values())
    for side in sides:
        for node in nested(side.nodes):
            if node.op_type not in _WITHOUT_MARKS and (numbers := _numbers(node, side, structure)):
                lengths = _lengths(node, side.shapes)
                if not lengths and node.outputs[0] in structure and node.op_type not in MOVES:
                    lengths = [Size.symbol(symbol) for symbol in symbols]
                meetings.update((length, number) for length in lengths for number in numbers)
    marks: dict[str, set[int]] = defaultdict(set)
    for length, number in meetings:
        for symbol in length.symbols.intersection(symbols):
            sizes = (number << doubling for doubling in range(8))
            reaching = (size for size in sizes if _at(length, symbol, size) >= number)
            if (size := next(reaching, number)) <= _LARGEST_SIZE:
                marks[symbol].add(size)
    return marks


def _numbers(node: ir.Node, side: Side, structure: Structure) -> set[int]:
    settings = (node.attributes[name] for name in _SIZE_ATTRIBUTES if name in node.attributes)
    numbers = [number for setting in settings for number in setting.value or ()]
    is_of_sizes = node.outputs[0] in structure
    for at, value in enumerate(node.inputs[:3]):
        tensor = constant_tensor(value)
        if tensor is not None and node.op_type in ("Gather", "Slice") and not at:
            numbers += tensor.shape.numpy()
        elif tensor is not None and tensor.size == 1 and tensor.dtype in FLOATS and is_of_sizes:
            numbers.append(tensor.numpy().item())
        elif value is not None:
            numbers += [item for item in side.shapes.contents(value) or () if isinstance(item, int)]
    if node.op_type == "Cast" and is_of_sizes:
        numbers.append(_LAST_EXACT_SIZES.get(side.shapes.dtype(node.outputs[0]), 0))
    return {int(abs(number)) for number in numbers if 1 < abs(number) <= _LARGEST_SIZE}


def _lengths(node: ir.Node, shapes: Shapes) -> list[Size]:
    """The symbolic lengths and sizes that `node` works on."""
    values = [value for value in node.inputs if value is not None]
    lengths = [dim for value in values for dim in shapes.contents(value) or ()]
    shape = shapes.shape(values[0]) or () if values else ()
    if node.op_type == "Slice" and len(values) > 3 and (axes := shapes.contents(values[3])):
        lengths += [shape[a] for a in axes if isinstance(a, int) and -len(shape) <= a < len(shape)]
    elif "kernel_shape" in node.attributes or "Conv" in node.op_type:
        lengths += shape[2:]
    else:
        lengths += [dim for value in values for dim in shapes.shape(value) or ()]
    return [dim for dim in lengths if isinstance(dim, Size)]


def _at(length: Size, symbol: str, size: int) -> int:
    try:
        return length.evaluate(dict.fromkeys(length.symbols, 2) | {symbol: size})
    except ZeroDivisionError:
        return 0


def padded_symbols(sides: Sequence[Side]) -> set[str]:
    """The symbols on spatial axes. At a size of 0 those have only padding, and no statistics."""
    return {
        symbol
        for side in sides
        for node in nested(side.nodes)
        if node.op_type.endswith(_SPATIAL) and node.inputs[0]
        for dim in (side.shapes.shape(node.inputs[0]) or ())[1:]
        if isinstance(dim, Size)
        for symbol in dim.symbols
    }


def joins_fit(side: Side, sizes: Mapping[str, int]) -> bool:
    """ONNX Runtime lets an empty part of a Concat have any shape, and then gives stray memory."""
    for node in (node for node in side.nodes if node.op_type == "Concat"):
        shapes = [shape for value in node.inputs if value and (shape := side.shapes.shape(value))]
        axis = node.attributes.get_int("axis", 0)
        with suppress(KeyError, ZeroDivisionError):
            others = (
                tuple(
                    evaluate(dim, sizes) for at, dim in enumerate(shape) if at != axis % len(shape)
                )
                for shape in shapes
            )
            if len(set(others)) > 1:
                return False
    return True
