"""Finds the images among a model's inputs and outputs, and the axis that holds their channels."""

from collections import deque
from collections.abc import Iterator

import onnx_ir as ir

from graphopt.files.ports import required_inputs
from graphopt.graph.axes import crossing_of
from graphopt.graph.reader import Reader
from graphopt.graph.shapes import Shapes

FIRST, LAST = 1, 3
PERM_TO = {FIRST: (0, 3, 1, 2), LAST: (0, 2, 3, 1)}
_RANK = 4
_COLOR_COUNTS = (1, 3, 4)

# A 4-D value next to one of these is a cache, a mask or a stack of matrices.
_MATRIX_OPERATORS = frozenset(
    {"Attention", "Einsum", "GroupQueryAttention", "MatMul", "MultiHeadAttention"}
)

Axes = tuple[int, ...]


def find_images(model: ir.Model) -> dict[ir.Value, int]:
    """The 4-D inputs and outputs that are images, each with its channel axis, FIRST or LAST."""
    rw = Reader(model, Shapes(model))
    images: dict[ir.Value, int] = {}
    for value in [*required_inputs(model), *model.graph.outputs]:
        if _is_4d(rw, value) and (axis := _channel_axis(rw, value, images)) is not None:
            images[value] = axis
    return images


def _channel_axis(rw: Reader, start: ir.Value, images: dict[ir.Value, int]) -> int | None:
    """Ask the nearest operator that has a layout, then the sizes."""
    is_matrices = False
    for value, axes in _same_image(rw, start):
        if (axis := images.get(value) or _axis_by_operators(rw, value)) is not None:
            return axes[axis] if axes[axis] in (FIRST, LAST) else None
        is_matrices |= any(node.op_type in _MATRIX_OPERATORS for node in _neighbours(value))
    is_weight = any(_has_a_layout(rw, node) for node in start.consumers())
    if is_matrices or is_weight:
        return None
    sizes = rw.shapes.shape(start) or ()
    guesses = [axis for image, axis in images.items() if rw.shapes.shape(image) == sizes]
    guesses += [axis for axis in (FIRST, LAST) if sizes[axis] in _COLOR_COUNTS]
    return next(iter(guesses), FIRST if start.is_graph_input() else None)


def _axis_by_operators(rw: Reader, value: ir.Value) -> int | None:
    for node in [value.producer(), *(use.node for use in value.uses() if use.idx == 0)]:
        if node is not None and (crossing := crossing_of(rw, node)):
            axes = crossing.outputs[0] if node is value.producer() else crossing.inputs[0]
            if crossing.channels in axes:
                return axes.index(crossing.channels)
    return FIRST if _borders_group_norm(value) else None


def _borders_group_norm(value: ir.Value) -> bool:
    """Exporters write GroupNorm as an InstanceNormalization between two Reshapes."""
    reshapes = [node for node in _neighbours(value) if node.op_type == "Reshape"]
    grouped = [v for node in reshapes for v in (node.inputs[0], node.outputs[0]) if v is not None]
    return any(n.op_type == "InstanceNormalization" for v in grouped for n in _neighbours(v))


def _same_image(rw: Reader, start: ir.Value) -> Iterator[tuple[ir.Value, Axes]]:
    """The values whose axes stand for those of `start`, nearest first, and for which ones."""
    found = {start: tuple(range(_RANK))}
    waiting = deque([start])
    while waiting:
        value = waiting.popleft()
        yield value, found[value]
        for node in _neighbours(value):
            crossing = crossing_of(rw, node)
            if crossing is None or crossing.channels or node.op_type in _MATRIX_OPERATORS:
                continue
            ports = dict([*crossing.operands(node), *crossing.results(node)])
            meaning = dict(zip(ports.get(value, ()), found[value], strict=False))
            for other, axes in ports.items():
                is_same = len(axes) == _RANK and meaning.keys() == set(axes)
                if is_same and other not in found and not other.is_initializer():
                    found[other] = tuple(meaning[axis] for axis in axes)
                    waiting.append(other)


def _has_a_layout(rw: Reader, node: ir.Node) -> bool:
    return (crossing := crossing_of(rw, node)) is not None and crossing.channels is not None


def _neighbours(value: ir.Value) -> list[ir.Node]:
    return [node for node in (value.producer(), *value.consumers()) if node is not None]


def _is_4d(rw: Reader, value: ir.Value) -> bool:
    return len(rw.shapes.shape(value) or ()) == _RANK
