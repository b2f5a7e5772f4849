"""Finds the images among a model's inputs and outputs, and the axis that holds their channels."""

from collections import deque
from collections.abc import Iterator

import onnx_ir as ir

from graphopt.files.ports import required_inputs
from graphopt.graph.shapes import Shapes

FIRST, LAST = 1, 3
PERM_TO = {FIRST: (0, 3, 1, 2), LAST: (0, 2, 3, 1)}
_RANK = 4
_COLOR_COUNTS = (1, 3, 4)

# The axis on which an operator expects the channels of its first input, and leaves them.
_CHANNEL_AXES = dict.fromkeys(
    """AveragePool BatchNormalization Conv ConvInteger ConvTranspose DeformConv DepthToSpace
    FusedConv GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample GroupNormalization
    InstanceNormalization LRN LpPool MaxPool MaxRoiPool MaxUnpool QLinearConv RoiAlign
    SpaceToDepth""".split(),
    FIRST,
) | dict.fromkeys(["GroupNorm", "NhwcConv", "NhwcFusedConv", "NhwcMaxPool", "SkipGroupNorm"], LAST)

# A 4-D value next to one of these is a cache, a mask or a stack of matrices.
_MATRIX_OPERATORS = frozenset(
    {"Attention", "Einsum", "GroupQueryAttention", "MatMul", "MultiHeadAttention"}
)
_MOVES_AXES = frozenset({"Gather", "GatherND", "If", "Loop", "Reshape", "Scan"})

Axes = tuple[int, ...]


def find_images(model: ir.Model) -> dict[ir.Value, int]:
    """The 4-D inputs and outputs that are images, each with its channel axis, FIRST or LAST."""
    shapes = Shapes(model)
    images: dict[ir.Value, int] = {}
    for value in [*required_inputs(model), *model.graph.outputs]:
        if _is_4d(shapes, value) and (axis := _channel_axis(shapes, value, images)) is not None:
            images[value] = axis
    return images


def _channel_axis(shapes: Shapes, start: ir.Value, images: dict[ir.Value, int]) -> int | None:
    """Ask the nearest operator that has a layout, then the sizes."""
    is_matrices = False
    for value, axes in _same_image(shapes, start):
        if (axis := images.get(value) or _axis_by_operators(shapes, value)) is not None:
            return axes[axis] if axes[axis] in (FIRST, LAST) else None
        is_matrices |= any(node.op_type in _MATRIX_OPERATORS for node in _neighbours(value))
    is_weight = any(use.node.op_type in _CHANNEL_AXES for use in start.uses())
    if is_matrices or is_weight:
        return None
    sizes = shapes.shape(start) or ()
    guesses = [axis for image, axis in images.items() if shapes.shape(image) == sizes]
    guesses += [axis for axis in (FIRST, LAST) if sizes[axis] in _COLOR_COUNTS]
    return next(iter(guesses), FIRST if start.is_graph_input() else None)


def _axis_by_operators(shapes: Shapes, value: ir.Value) -> int | None:
    readers = [use.node for use in value.uses() if use.idx == 0]
    for node in [value.producer(), *readers]:
        if node is not None and node.op_type in _CHANNEL_AXES:
            flag = node.attributes.get("channels_last")
            return _CHANNEL_AXES[node.op_type] if flag is None else LAST if flag.value else FIRST
    return FIRST if _borders_group_norm(value) else None


def _borders_group_norm(value: ir.Value) -> bool:
    """Exporters spell GroupNorm as an InstanceNormalization between two Reshapes."""
    reshapes = [node for node in _neighbours(value) if node.op_type == "Reshape"]
    grouped = [v for node in reshapes for v in (node.inputs[0], node.outputs[0]) if v is not None]
    return any(n.op_type == "InstanceNormalization" for v in grouped for n in _neighbours(v))


def _same_image(shapes: Shapes, start: ir.Value) -> Iterator[tuple[ir.Value, Axes]]:
    """The values whose axes stand for those of `start`, nearest first, and for which ones."""
    found = {start: tuple(range(_RANK))}
    waiting = deque([start])
    while waiting:
        value = waiting.popleft()
        yield value, found[value]
        for node in filter(_keeps_axes, _neighbours(value)):
            for other in [*node.inputs, *node.outputs]:
                if other is None or other in found or other.is_initializer():
                    continue
                if _is_4d(shapes, other):
                    found[other] = _axes_across(node, value, found[value])
                    waiting.append(other)


def _axes_across(node: ir.Node, value: ir.Value, axes: Axes) -> Axes:
    if node.op_type != "Transpose":
        return axes
    perm = list(node.attributes.get_ints("perm") or reversed(range(_RANK)))
    if value.producer() is node:
        return tuple(axes[perm.index(axis)] for axis in range(_RANK))
    return tuple(axes[axis] for axis in perm)


def _keeps_axes(node: ir.Node) -> bool:
    op_type = node.op_type
    is_apart = op_type in _MOVES_AXES or op_type in _MATRIX_OPERATORS or op_type in _CHANNEL_AXES
    return not node.domain and not is_apart


def _neighbours(value: ir.Value) -> list[ir.Node]:
    return [node for node in (value.producer(), *value.consumers()) if node is not None]


def _is_4d(shapes: Shapes, value: ir.Value) -> bool:
    return len(shapes.shape(value) or ()) == _RANK
