"""Boundary values: where the nodes of both sides say that a difference may lie."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.check.claim import Side
from graphopt.check.execute.context import is_plain
from graphopt.check.inputs.domains import Domain
from graphopt.check.inputs.lookups import keys_of, rows_of
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import nested
from graphopt.graph.operators import COMPARISONS, FLOATS, MOVES, REDUCTIONS
from graphopt.graph.shapes import Shapes

_MAX_FOLLOWED, _MAX_BOUNDARIES, _BOUNDARY_ELEMENTS, _DIFFERING_ROWS = 64, 24, 1 << 12, 32
_LARGEST_TRIP_COUNT = 1 << 12
_THRESHOLDS = frozenset({*COMPARISONS, "Clip", "Max", "Min"})
_STEPS = frozenset({"Ceil", "Floor", "Round"})
_AFFINE = frozenset({"Add", "Div", "Mul", "Sub"})
_INTEGER_ARITHMETIC = _AFFINE.union("Abs Clip CumSum Max Min Mod Neg Pow Where".split(), REDUCTIONS)
# Their second operand indexes the first along `axis`, which by default is this.
_INDEXING = {
    **dict.fromkeys(("Gather", "GatherBlockQuantized", "GatherElements", "ScatterElements"), 0),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), 1),
    "ArrayFeatureExtractor": -1,
}
_SIZE_OPERANDS = {
    **dict.fromkeys("BlackmanWindow ConstantOfShape HammingWindow HannWindow Loop".split(), (0,)),
    **dict.fromkeys("AffineGrid CenterCropPad Expand OneHot Reshape Split Tile TopK".split(), (1,)),
    **dict.fromkeys("SplitToSequence Squeeze Unsqueeze Upsample".split(), (1,)),
    **dict.fromkeys(("Col2Im", "DFT"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    **dict.fromkeys(("Resize", "Slice"), (1, 2, 3, 4)),
    **dict.fromkeys(("MelWeightMatrix", "Range"), (0, 1, 2)),
    "MaxUnpool": (2,),
}


class _Use(NamedTuple):
    """`node` reads `scale * input + shift` at `position`."""

    node: ir.Node
    position: int
    scale: Array
    shift: Array


def domains_of(sides: Sequence[Side]) -> dict[str, Domain]:
    """For each input of the first side that can be drawn."""
    members = {node for side in sides for node in nested(side.nodes)}
    domains = {}
    for (name, value), declared in zip(sides[0].inputs.items(), sides[0].types, strict=True):
        dtype, container = _elements(value, declared)
        if dtype is ir.DataType.STRING or (dtype and is_plain(dtype)):
            readers = {s.inputs[name]: s for s in sides if name in s.inputs}
            domain = _domain(dtype, container, readers, members.__contains__)
            domains[name] = replace(domain, is_optional=declared.HasField("optional_type"))
    return domains


def _elements(
    value: ir.Value, declared: onnx.TypeProto
) -> tuple[ir.DataType, list[object] | int | None]:
    if declared.HasField("map_type"):
        has_words = declared.map_type.key_type == ir.DataType.STRING
        vocabulary = "string_vocabulary" if has_words else "int64_vocabulary"
        known = (node.attributes.get(vocabulary) for node in value.consumers())
        keys = next((found.value for found in known if found), ["a", "b"] if has_words else [0, 1])
        return ir.DataType(declared.map_type.value_type.tensor_type.elem_type), list(keys)
    if declared.HasField("optional_type"):
        return _elements(value, declared.optional_type.elem_type)
    if declared.HasField("sequence_type"):
        return ir.DataType(declared.sequence_type.elem_type.tensor_type.elem_type), 3
    return ir.DataType(declared.tensor_type.elem_type), None


def _domain(
    dtype: ir.DataType,
    container: list[object] | int | None,
    readers: dict[ir.Value, Side],
    within: Callable[[ir.Node], bool],
) -> Domain:
    def carries_size(node: ir.Node, at: int) -> bool:
        if node.op_type == "Cast":
            return ir.DataType(node.attributes["to"].value or 0).is_integer()
        return node.op_type in _INTEGER_ARITHMETIC or (node.op_type in MOVES and not at)

    uses = {value: list(_uses(value, within, _keeps_values)) for value in readers}
    every = [use for found in uses.values() for use in found]
    reached = (
        [u for v in readers for u in _uses(v, within, carries_size)]
        if dtype.is_integer()
        else every
    )
    is_size = any(use.position in _SIZE_OPERANDS.get(use.node.op_type, ()) for use in reached)
    lookups = [
        (use.node, readers[value].shapes)
        for value, found in uses.items()
        for use in found
        if dtype.is_integer() and use.node.op_type in _INDEXING and use.position == 1
    ]
    direct = [use.node for use in every if (use.scale == 1).all() and not use.shift.any()]
    keys, disputed = keys_of(direct)
    marks = [
        *_differing_rows([node for node, _ in lookups]),
        *(np.array(key) for key in (*disputed, *keys) if isinstance(key, float)),
        *(m for u in every for m in _marks(u)),
    ]
    limit = _LARGEST_TRIP_COUNT if is_size else 6e4 if dtype is ir.DataType.FLOAT16 else 1e30
    marks = [mark for mark in marks if mark.size and (abs(mark) <= limit).all()]
    is_read = any(use.node.op_type not in ("Shape", "Size") for use in every)
    return Domain(
        dtype.numpy(),
        table=min((_table(*lookup) for lookup in lookups), default=None),
        is_size=is_size,
        is_divisor=any(node.op_type == "Div" and node.inputs[1] in readers for node in direct),
        shape_only=not is_read and not any(v in side.outputs for v, side in readers.items()),
        boundaries=_rarest_first(marks)[:_MAX_BOUNDARIES],
        keys=tuple(key for key in keys if _can_hold(dtype, key)),
        disputed=tuple(key for key in disputed if _can_hold(dtype, key)),
        rows=rows_of(direct),
        container=container,
    )


def _rarest_first(marks: Sequence[Array]) -> tuple[Array, ...]:
    """A value that only one side has is where the sides part."""
    distinct = {(mark.shape, mark.tobytes()): mark for mark in marks}
    counts = Counter((mark.shape, mark.tobytes()) for mark in marks)
    return tuple(distinct[key] for key in sorted(counts, key=counts.__getitem__))


def _can_hold(dtype: ir.DataType, key: Any) -> bool:
    if isinstance(key, str):
        return dtype is ir.DataType.STRING
    is_number = dtype.is_integer() or dtype in FLOATS
    return isinstance(key, int) and is_number and bool(dtype.min <= key <= dtype.max)


def _keeps_values(node: ir.Node, at: int) -> bool:
    is_affine = node.op_type in _AFFINE and _operand(node, 1 - at) is not None
    return is_affine or (
        node.op_type in (*MOVES, "Abs", "Cast") and (not at or node.op_type == "Concat")
    )


def _uses(
    value: ir.Value, within: Callable[[ir.Node], bool], passes_on: Callable[[ir.Node, int], bool]
) -> Iterator[_Use]:
    reached = {value: (np.ones(()), np.zeros(()))}
    for current in (waiting := [value]):  # grows as it is read
        for node, at in current.uses():
            if within(node):
                yield (use := _Use(node, at, *reached[current]))
                if len(waiting) < _MAX_FOLLOWED and passes_on(node, at):
                    fresh = [output for output in node.outputs if output not in reached]
                    reached.update(dict.fromkeys(fresh, _after(use)))
                    waiting += fresh


def _after(use: _Use) -> tuple[Array, Array]:
    node, at, scale, shift = use
    constant = _operand(node, 1 - at) if node.op_type in _AFFINE else None
    if constant is None or not _broadcast(constant, scale, shift):
        return scale, shift
    with np.errstate(all="ignore"):
        if node.op_type in ("Mul", "Div"):
            factor = constant if node.op_type == "Mul" else 1 / constant
            return scale * factor, shift * factor
        if node.op_type == "Sub" and at:
            return -scale, constant - shift
        return scale, shift + (constant if node.op_type == "Add" else -constant)


def _marks(use: _Use) -> Iterator[Array]:
    """The inputs at which this node meets a threshold, a step, or a cancellation."""
    node, at, scale, shift = use
    levels: list[Array | None] = []
    if node.op_type in ("Clip", "Shrink", "ThresholdedRelu") and node.attributes:
        levels = [np.array(a.value) for a in node.attributes.values() if a.value is not None]
    elif node.op_type in _THRESHOLDS:
        levels = [_operand(node, other) for other in range(len(node.inputs)) if other != at]
    elif node.op_type == "NonMaxSuppression" and at == 1:
        levels = [_operand(node, 4)]
    elif node.op_type in _STEPS:
        levels = [np.array(level) for level in (0.5, 1.0, 2.5, 7.0)]
    elif node.op_type in ("Add", "Sub") and _operand(node, 1 - at) is not None:
        (scale, shift), levels = _after(use), [np.zeros(())]
    for level in levels:
        if level is not None and _broadcast(level, scale, shift):
            with np.errstate(all="ignore"):
                yield np.asarray((level - shift) / scale)


def _broadcast(*arrays: Array) -> bool:
    shapes = {array.shape for array in arrays if array.size > 1}
    return len(shapes) < 2


def _operand(node: ir.Node, position: int) -> Array | None:
    value = node.inputs[position] if 0 <= position < len(node.inputs) else None
    tensor = constant_tensor(value)
    if tensor is None or not 0 < tensor.size <= _BOUNDARY_ELEMENTS or not is_plain(tensor.dtype):
        return None
    return tensor.numpy().astype(np.float64)


def _indexed_axis(node: ir.Node) -> int:
    axis = node.attributes["axis"].value if "axis" in node.attributes else None
    return axis if isinstance(axis, int) else _INDEXING[node.op_type]


def _table(node: ir.Node, shapes: Shapes) -> int:
    """The length of the indexed axis, or 1 if that varies."""
    shape, axis = (node.inputs[0] and shapes.shape(node.inputs[0])) or (), _indexed_axis(node)
    size = shape[axis] if -len(shape) <= axis < len(shape) else 1
    return max(size, 1) if isinstance(size, int) else 1


def _differing_rows(lookups: Sequence[ir.Node]) -> Iterator[Array]:
    """The indices at which tables of one shape are furthest apart."""
    first: dict[tuple[int, ...], ir.TensorProtocol] = {}
    for node in lookups:
        table, axis = constant_tensor(node.inputs[0]), _indexed_axis(node)
        if table is None or not (table.size and -len(table.shape) <= axis < len(table.shape)):
            continue
        if (other := first.setdefault(tuple(table.shape.numpy()), table)) is not table:
            a, b = (np.moveaxis(each.numpy(), axis, 0) for each in (table, other))
            a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
            rows = np.flatnonzero((a != b).any(axis=1))
            if is_plain(table.dtype) and is_plain(other.dtype):
                rows = rows[np.argsort(-np.abs(a[rows].astype(np.float32) - b[rows]).max(axis=1))]
            yield rows[:_DIFFERING_ROWS].astype(np.float64)


def tests_for_nonfinite(sides: Sequence[Side]) -> bool:
    """A test of a Softmax's result is for wholly masked rows, which the probes of masks cover."""
    tests = (
        node
        for side in sides
        for node in nested(side.nodes)
        if node.op_type.startswith(("Imputer", "IsInf", "IsNaN", "TreeEnsemble"))
        or (node.op_type == "Equal" and len(set(node.inputs)) == 1)
    )
    return not all(_follows_softmax(node.inputs[0]) for node in tests)


def _follows_softmax(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    if node is not None and node.op_type == "Cast":
        return _follows_softmax(node.inputs[0])
    return node is not None and node.op_type == "Softmax"
