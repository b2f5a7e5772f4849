"""GridSample from Gathers, and RoiAlign in the coordinates that its first version had."""

import itertools
from functools import reduce

import numpy as np
import onnx_ir as ir

from graphopt.graph.axes.settings import operand, operands
from graphopt.graph.builder import Builder
from graphopt.opset.step import Outputs, cast, length

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_FAR = 2.0**40  # Outside any picture, and safe to cast to an integer.
# The weights of four neighbours, as polynomials in the distance from the second (Keys, a = -0.75).
_CUBIC = {
    -1: (-0.75, 1.5, -0.75, 0.0),
    0: (1.25, -2.25, 0.0, 1.0),
    1: (-1.25, 1.5, 0.75, 0.0),
    2: (0.75, -0.75, 0.0, 0.0),
}


def grid_sample_in_a_plane(rw: Builder, node: ir.Node) -> Outputs:
    if rw.rank(operand(node)) != 4:
        return grid_sample(rw, node)
    mode = rw.attribute(node, "mode")
    return rw.copy(node, mode=mode if mode == "nearest" else f"bi{mode}").outputs


def grid_sample(rw: Builder, node: ir.Node) -> Outputs:
    """A weighted sum of neighbours, each a Gather from a table with one row for each pixel."""
    x, grid = operands(node)
    rank, dtype = rw.rank(x), rw.dtype(x)
    spatial = range(2, rank)
    exact = ir.DataType.DOUBLE if rw.dtype(grid) == ir.DataType.DOUBLE else _FLOAT
    framed = x
    if rw.attribute(node, "padding_mode") == "zeros":
        framed = rw.op.Pad(x, [0, 0, *[1] * len(spatial)] * 2)
    pixels = rw.op.Flatten(rw.op.Transpose(framed, perm=[0, *spatial, 1]), axis=rank - 1)
    items = rw.op.Unsqueeze(rw.op.Range(0, length(rw, x, 0), 1), axes=list(range(1, rank - 1)))
    coordinates = (rw.op.Gather(cast(rw, grid, exact), rank - 1 - at, axis=-1) for at in spatial)
    taps = [_taps(rw, node, *each) for each in zip(coordinates, spatial, strict=True)]
    terms = []
    for corner in itertools.product(*taps):
        rows = items
        for axis, (index, _) in zip(spatial, corner, strict=True):
            rows = rw.op.Add(rw.op.Mul(rows, length(rw, framed, axis)), index)
        term = rw.op.Gather(pixels, rows)
        if weights := [weight for _, weight in corner if weight is not None]:
            weight = rw.op.Unsqueeze(reduce(rw.op.Mul, weights), axes=[rank - 1])
            term = rw.op.Mul(cast(rw, term, exact), weight)
        terms.append(term)
    total = cast(rw, reduce(rw.op.Add, terms), dtype)
    return [rw.op.Transpose(total, perm=[0, rank - 1, *range(1, rank - 1)])]


def _taps(
    rw: Builder, node: ir.Node, coordinate: ir.Value, axis: int
) -> list[tuple[ir.Value, ir.Value | None]]:
    """Along one axis, the index of each neighbour and its weight."""
    size, mode = length(rw, operand(node), axis), rw.attribute(node, "mode")
    extent, shifted = cast(rw, size, rw.dtype(coordinate)), rw.op.Add(coordinate, 1.0)
    if rw.attribute(node, "align_corners"):
        place = rw.op.Mul(rw.op.Mul(shifted, 0.5), rw.op.Sub(extent, 1.0))
    else:
        place = rw.op.Mul(rw.op.Sub(rw.op.Mul(shifted, extent), 1.0), 0.5)
    whole = rw.op.Round(place) if mode == "nearest" else rw.op.Floor(place)
    first, part = cast(rw, rw.op.Clip(whole, -_FAR, _FAR), _INT64), rw.op.Sub(place, whole)
    weights: dict[int, ir.Value | None] = {0: None}
    if mode.endswith("linear"):
        weights = {0: rw.op.Sub(rw.op.Add(whole, 1.0), place), 1: part}
    elif mode.endswith("cubic"):
        weights = {offset: _polynomial(rw, part, each) for offset, each in _CUBIC.items()}
    return [(_inside(rw, node, rw.op.Add(first, at), size), each) for at, each in weights.items()]


def _polynomial(rw: Builder, x: ir.Value, coefficients: tuple[float, ...]) -> ir.Value:
    total = rw.op.Mul(x, coefficients[0])
    for coefficient in coefficients[1:-1]:
        total = rw.op.Mul(rw.op.Add(total, coefficient), x)
    return rw.op.Add(total, coefficients[-1])


def _inside(rw: Builder, node: ir.Node, index: ir.Value, size: ir.Value) -> ir.Value:
    """Where an index reads, if it may lie outside. With zeros, the picture has a frame of them."""
    padding = rw.attribute(node, "padding_mode")
    if padding == "zeros":
        return rw.op.Min(rw.op.Max(rw.op.Add(index, 1), 0), rw.op.Add(size, 1))
    if padding == "border":
        return rw.op.Min(rw.op.Max(index, 0), rw.op.Sub(size, 1))
    is_aligned = rw.attribute(node, "align_corners")
    period = rw.op.Max(rw.op.Mul(rw.op.Sub(size, is_aligned), 2), 1)
    phase = rw.op.Mod(index, period)
    return rw.op.Min(phase, rw.op.Sub(rw.op.Sub(period, 1 - is_aligned), phase))


def roi_align_without_shift(rw: Builder, node: ir.Node) -> Outputs:
    """Shifting the boxes is not enough, since the old version widens a small box to one pixel.

    So each sample becomes a box of one pixel around it. Where the number of samples follows the
    box's size, each bin becomes a box, and those below a pixel have just that one sample.
    """
    if rw.attribute(node, "coordinate_transformation_mode") != "half_pixel":
        return rw.copy(node, coordinate_transformation_mode=None).outputs
    x, rois, items = operands(node)
    ratio, mode = rw.attribute(node, "sampling_ratio"), rw.attribute(node, "mode")
    samples = max(ratio, 1)
    rows, columns = (rw.attribute(node, f"output_{name}") * samples for name in ("height", "width"))
    corners = rw.op.Sub(rw.op.Mul(rois, rw.attribute(node, "spatial_scale")), 0.5)
    low, high = rw.node("Split", rw.op.Unsqueeze(corners, axes=[1]), axis=2, outputs=2).outputs
    cell = rw.op.Div(rw.op.Sub(high, low), [columns, rows])
    middles = np.array([(column, row) for row in range(rows) for column in range(columns)]) + 0.5
    centres = rw.op.Add(low, rw.op.Mul(cell, middles))
    if ratio > 0:
        start = end = rw.op.Sub(centres, 0.5)
    else:
        start = rw.op.Sub(centres, rw.op.Mul(rw.op.Max(cell, 1.0), 0.5))
        # The kernel counts samples from `end - start`, which must not round past a whole number.
        count = rw.op.Ceil(cell)
        margin = rw.op.Mul(rw.op.Add(rw.op.Abs(start), count), 2.0**-23)
        least, most = rw.op.Add(rw.op.Sub(count, 1.0), margin), rw.op.Sub(count, margin)
        end = rw.op.Add(start, rw.op.Min(rw.op.Max(cell, least), most))
    boxes = rw.op.Flatten(rw.op.Concat(start, end, axis=2), axis=2)
    owners = rw.op.Expand(rw.op.Unsqueeze(items, axes=[1]), [1, rows * columns])
    owners = rw.op.Reshape(owners, [-1])
    values = rw.op.RoiAlign(x, boxes, owners, mode=mode, sampling_ratio=min(ratio, 1))
    channels = rw.op.Gather(rw.op.Shape(x), [1])
    shape = rw.op.Concat(rw.op.Shape(items), [rows, columns], channels, axis=0)
    y = rw.op.Transpose(rw.op.Reshape(values, shape), perm=[0, 3, 1, 2])
    if ratio <= 0:  # A box without an area has no samples.
        least_side = rw.op.Unsqueeze(rw.op.ReduceMin(cell, axes=[2]), axes=[3])
        return [rw.op.Where(rw.op.Greater(least_side, 0.0), y, 0.0)]
    pool = rw.op.MaxPool if mode == "max" else rw.op.AveragePool
    return [pool(y, kernel_shape=[ratio] * 2, strides=[ratio] * 2)]
