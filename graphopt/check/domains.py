"""Which values an input may take, judging by the nodes that read it."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from graphopt.check.probes import Domain
from graphopt.graph.constants import constant_tensor
from graphopt.graph.shapes import Shapes

_MAX_FOLLOWED = 64
_MOVING = frozenset(
    "Cast Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose "
    "Unsqueeze".split()
)
_THRESHOLDS = frozenset("Clip Equal Greater GreaterOrEqual Less LessOrEqual Max Min".split())
_INTEGER_ARITHMETIC = frozenset(
    "Abs Add Clip Concat CumSum Div Max Min Mod Mul Neg Pow ReduceMax ReduceMin ReduceProd "
    "ReduceSum Sub Where".split()
)
_INTEGERS = frozenset(dtype for dtype in ir.DataType if dtype.is_integer())
_INDEXING = frozenset({"Gather", "GatherElements", "ScatterElements"})
_SIZE_OPERANDS = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "DFT": (1, 2),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "Loop": (0,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "SplitToSequence": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
}

Within = Callable[[ir.Node], bool]


def domain_of(value: ir.Value, dtype: ir.DataType, shapes: Shapes, within: Within) -> Domain:
    """Only the nodes that `within` accepts are looked at."""
    direct = list(_uses(value, within, lambda node, at: node.op_type in _MOVING and not at))

    def carries_size(node: ir.Node, at: int) -> bool:
        if node.op_type == "Cast":
            return node.attributes.get_int("to") in _INTEGERS
        return node.op_type in _INTEGER_ARITHMETIC or (node.op_type in _MOVING and not at)

    reached = _uses(value, within, carries_size) if dtype.is_integer() else direct
    tables = [_table(node, shapes) for node, at in direct if node.op_type in _INDEXING and at == 1]
    return Domain(
        dtype.numpy(),
        table=min(tables) if tables and dtype.is_integer() else None,
        is_size=any(at in _SIZE_OPERANDS.get(node.op_type, ()) for node, at in reached),
        landmarks=tuple(dict.fromkeys(m for node, _ in direct for m in _thresholds(node))),
    )


def _uses(
    value: ir.Value, within: Within, passes_on: Callable[[ir.Node, int], bool]
) -> Iterator[tuple[ir.Node, int]]:
    values = [value]
    for current in values:  # grows as it is read
        for node, at in current.uses():
            if within(node):
                yield node, at
                if len(values) < _MAX_FOLLOWED and passes_on(node, at):
                    values.extend(output for output in node.outputs if output not in values)


def _table(node: ir.Node, shapes: Shapes) -> int:
    """The length of the indexed axis, or 1 if that varies."""
    table = node.inputs[0]
    if table is None:
        return 1
    tensor = constant_tensor(table)
    shape = tensor.shape.numpy() if tensor is not None else shapes.shape(table)
    axis = node.attributes["axis"].value if "axis" in node.attributes else 0
    known = shape is not None and isinstance(axis, int) and -len(shape) <= axis < len(shape)
    size = shape[axis] if shape and known else 1
    return max(size, 1) if isinstance(size, int) else 1


def _thresholds(node: ir.Node) -> Iterator[float]:
    for operand in node.inputs if node.op_type in _THRESHOLDS else ():
        tensor = None if operand is None else constant_tensor(operand)
        if tensor is not None and tensor.size == 1 and not tensor.dtype.is_string():
            mark = float(tensor.numpy().item())
            if np.isfinite(mark) and abs(mark) < 1e9:
                yield mark


def size_constants(nodes: Iterator[ir.Node] | list[ir.Node], limit: int) -> list[int]:
    """Integers up to `limit` at which `nodes` may treat a size differently, in rising order."""
    found: set[int] = set()
    for node in nodes:
        if node.op_type in ("Reshape", "Concat"):
            continue
        for operand in node.inputs:
            tensor = None if operand is None else constant_tensor(operand)
            if tensor is not None and tensor.size <= 8 and tensor.dtype.is_integer():
                found.update(abs(number) for number in tensor.numpy().ravel().tolist())
        for name in ("starts", "ends") if node.op_type == "Slice" else ():
            found.update(map(abs, node.attributes.get_ints(name, ())))
    return sorted(number for number in found if number <= limit)
