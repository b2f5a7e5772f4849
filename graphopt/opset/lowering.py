"""The steps down: each does without what one version of an operator brought."""

from functools import reduce
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.graph.axes.settings import operand, operands, optional_operand
from graphopt.graph.builder import Builder
from graphopt.graph.change import is_used
from graphopt.graph.decline import Decline
from graphopt.graph.schemas import signature
from graphopt.graph.shapes import at_least
from graphopt.opset.decompositions.standard import function_body
from graphopt.opset.step import Outputs, Step, cast, known, length

_END = np.iinfo(np.int64).max
_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64


def without(name: str, setting: str) -> Step:
    def step(rw: Builder, node: ir.Node) -> None:
        if rw.attribute(node, name) == setting:
            raise Decline(f"it has no {name} '{setting}' there")

    return step


def expanded_if_set(*names: str) -> Step:
    """The standard's own decomposition, where one of these attributes is not at its default."""

    def step(rw: Builder, node: ir.Node) -> Outputs:
        formal = signature(node.op_type, "", rw.opset)
        assert formal is not None
        is_set = any(rw.attribute(node, name) != formal.defaults[name] for name in names)
        return function_body(rw, node) if is_set else None

    return step


def _is_integer(rw: Builder, value: ir.Value) -> bool:
    return (dtype := rw.shapes.dtype(value)) is not None and dtype.is_integer()


def in_int32(rw: Builder, node: ir.Node) -> Outputs:
    """For booleans and short integers, which wrap around when they are cast back."""
    dtype = rw.shapes.dtype(operand(node))
    is_short = dtype is not None and dtype.is_integer() and dtype.bitwidth < 32
    if dtype is None or not (dtype == ir.DataType.BOOL if node.op_type == "Pad" else is_short):
        return None
    wide = [x and (cast(rw, x, _INT32) if rw.dtype(x) == dtype else x) for x in node.inputs]
    return [cast(rw, rw.copy(node, *wide).outputs[0], dtype)]


def boolean_extreme(rw: Builder, node: ir.Node) -> Outputs:
    if rw.shapes.dtype(x := operand(node)) != ir.DataType.BOOL:
        return None
    return [rw.op.Greater(rw.copy(node, cast(rw, x, ir.DataType.FLOAT)).outputs[0], 0.0)]


def integer_extreme(rw: Builder, node: ir.Node) -> Outputs:
    """By Where, in a type for which runtimes have it."""
    dtype = rw.shapes.dtype(node.outputs[0])
    if dtype is None or not dtype.is_integer() or dtype == ir.DataType.UINT64:
        return None
    result, *others = (cast(rw, x, dtype if dtype == _INT32 else _INT64) for x in operands(node))
    for other in others:
        wins = (rw.op.Greater if node.op_type == "Max" else rw.op.Less)(other, result)
        result = rw.op.Where(wins, other, result)
    return [cast(rw, result, dtype)]


def integer_clip(rw: Builder, node: ir.Node) -> Outputs:
    x, low, high = operand(node), optional_operand(node, 1), optional_operand(node, 2)
    if not _is_integer(rw, x):
        return None
    x = rw.op.Max(x, low) if low else x
    return [rw.op.Min(x, high) if high else x]


def integer_relu(rw: Builder, node: ir.Node) -> Outputs:
    [x] = operands(node)
    return [rw.op.Max(x, 0)] if _is_integer(rw, x) else None


def mixed_power(rw: Builder, node: ir.Node) -> Outputs:
    base, exponent = operands(node)
    dtype = rw.shapes.dtype(base)
    if dtype is None or dtype.is_integer() or rw.shapes.dtype(exponent) == dtype:
        return None
    return [rw.op.Pow(base, cast(rw, exponent, dtype))]


def floored_modulo(rw: Builder, node: ir.Node) -> Outputs:
    x, divisor = operands(node)
    if rw.attribute(node, "fmod") or _is_integer(rw, x):
        return None
    rest = rw.op.Mod(x, divisor, fmod=1)
    is_opposed = rw.op.Less(rw.op.Mul(rw.op.Sign(rest), rw.op.Sign(divisor)), 0.0)
    return [rw.op.Where(is_opposed, rw.op.Add(rest, divisor), rest)]


def bounded_shift(rw: Builder, node: ir.Node) -> Outputs:
    """A shift by the whole width or more was undefined, and now gives zero."""
    x, shift = operands(node)
    dtype, amounts = rw.dtype(x), known(rw, shift)
    if amounts is not None and (amounts < dtype.bitwidth).all():
        return None
    is_within = cast(rw, rw.op.Less(shift, dtype.bitwidth), dtype)
    return [rw.op.Mul(rw.copy(node).outputs[0], is_within)]


def constant_as_tensor(rw: Builder, node: ir.Node) -> Outputs:
    tensor = rw.tensor(node.outputs[0])
    return None if tensor is None or "value" in node.attributes else [rw.value(tensor)]


def idle_dropout(rw: Builder, node: ir.Node) -> Outputs:
    """Outside training the versions differ only in their mask, so this serves both ways."""
    if any(map(is_used, node.outputs[1:])):
        raise Decline("its mask has changed")
    if rw.attribute(node, "training_mode"):
        raise Decline("it has no training mode there")
    return [rw.op.Dropout(node.inputs[0])]


def trilu(rw: Builder, node: ir.Node) -> Outputs:
    x, *shift = operands(node)
    rows, columns = (rw.op.Range(0, length(rw, x, axis), 1) for axis in (-2, -1))
    diagonal = rw.op.Unsqueeze(rw.op.Add(rows, *shift) if shift else rows, axes=[1])
    is_cut = (rw.op.Less if rw.attribute(node, "upper") else rw.op.Greater)(columns, diagonal)
    if rw.dtype(x) == ir.DataType.BOOL:
        return [rw.op.And(rw.op.Not(is_cut), x)]
    return [rw.op.Where(is_cut, np.zeros((), rw.dtype(x).numpy()), x)]


def layer_norm(rw: Builder, node: ir.Node) -> Outputs:
    """With its statistics. The standard's body cancels where the mean is large."""
    x, scale, *bias = operands(node)
    axes = list(range(rw.attribute(node, "axis") % rw.rank(x), rw.rank(x)))
    wide = x if rw.dtype(x) == ir.DataType.DOUBLE else cast(rw, x, ir.DataType.FLOAT)
    mean = rw.op.ReduceMean(wide, axes=axes)
    centred = rw.op.Sub(wide, mean)
    variance = rw.op.ReduceMean(rw.op.Mul(centred, centred), axes=axes)
    inverse = rw.op.Reciprocal(rw.op.Sqrt(rw.op.Add(variance, rw.attribute(node, "epsilon"))))
    y = rw.op.Mul(cast(rw, rw.op.Mul(centred, inverse), rw.dtype(x)), scale)
    stash = ir.DataType(rw.attribute(node, "stash_type"))
    return [reduce(rw.op.Add, bias, y), cast(rw, mean, stash), cast(rw, inverse, stash)]


def group_norm_by_group(rw: Builder, node: ir.Node) -> Outputs:
    (x, scale, bias), groups = operands(node), rw.attribute(node, "num_groups")
    members = rw.op.Div(rw.op.ReduceProd(rw.op.Shape(x, start=1)), groups)
    grouped = rw.op.Reshape(x, rw.op.Concat([0, groups], members, axis=0))
    y = rw.op.InstanceNormalization(grouped, scale, bias, epsilon=rw.attribute(node, "epsilon"))
    return [rw.op.Reshape(y, rw.op.Shape(x))]


def part_of_shape(rw: Builder, node: ir.Node) -> Outputs:
    start, end = rw.attribute(node, "start"), rw.attribute(node, "end", _END)
    if not node.attributes:
        return None
    return [rw.op.Slice(rw.op.Shape(node.inputs[0]), [start], [end])]


def along_last_axis(rw: Builder, node: ir.Node) -> Outputs:
    [x], axis = operands(node), rw.attribute(node, "axis")
    if axis == -1 or axis == rw.rank(x) - 1:
        return rw.copy(node, axis=-1).outputs
    swap = list(range(rw.rank(x)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    moved = rw.copy(node, rw.op.Transpose(x, perm=swap), axis=-1).outputs[0]
    return [rw.op.Transpose(moved, perm=swap)]


def reduction_over_no_axes(rw: Builder, node: ir.Node) -> Outputs:
    """It still takes the absolute value, square or logarithm, as it does over an axis of one."""
    if not rw.attribute(node, "noop_with_empty_axes"):
        return None
    x, *axes = operands(node)
    if axes and rw.shapes.shape(axes[0]) != (0,):
        return rw.copy(node, noop_with_empty_axes=None).outputs
    return rw.node(node.op_type, rw.op.Unsqueeze(x, axes=[0]), axes=[0], keepdims=0).outputs


def reshape_without_allowzero(rw: Builder, node: ir.Node) -> Outputs:
    """Without it a 0 copies the input's size, and a -1 is undefined beside an empty axis."""
    if not rw.attribute(node, "allowzero"):
        return None
    x, target = operands(node)
    asked, sizes = rw.shapes.contents(target), rw.shapes.shape(node.outputs[0]) or ()
    if asked and -1 in asked and sizes and isinstance(size := sizes[asked.index(-1)], int):
        target = rw.op.Add(target, [(size + 1) * (item == -1) for item in asked])
        asked = tuple(size if item == -1 else item for item in asked)
    source = dict(enumerate(rw.shapes.shape(x) or ()))
    if asked is None or not all(
        item in (-1, source.get(axis)) or at_least(item, 1) for axis, item in enumerate(asked)
    ):
        # Where the result is empty, the input is first given a 0 to copy in each place.
        column = rw.op.Reshape(x, [-1, *[1] * (rw.rank(node.outputs[0]) - 1)])
        x = rw.op.Expand(column, cast(rw, rw.op.Cast(target, to=ir.DataType.BOOL), _INT64))
    return [rw.op.Reshape(x, target)]


def uneven_split(rw: Builder, node: ir.Node) -> Outputs:
    [x, *given], parts, axis = operands(node), len(node.outputs), rw.attribute(node, "axis")
    shape = rw.shapes.shape(x)
    size = shape[axis] if shape else None
    is_invalid = isinstance(size, int) and -(-size // parts) * (parts - 1) > size  # if it ever runs
    if given or is_invalid or (size is not None and size % parts == 0):
        return rw.copy(node, num_outputs=None).outputs
    total = rw.op.Gather(rw.op.Shape(x), [axis])
    most = rw.op.Div(rw.op.Add(total, parts - 1), parts)
    rest = rw.op.Sub(total, rw.op.Mul(most, parts - 1))
    sizes = rw.op.Concat(*[most] * (parts - 1), rest, axis=0)
    return rw.copy(node, x, sizes, num_outputs=None).outputs


def split_as_slices(rw: Builder, node: ir.Node) -> Outputs:
    """Where the sizes are computed, and so cannot become an attribute."""
    x, *given = operands(node)
    if not given or known(rw, given[0]) is not None:
        return None
    bounds = [rw.value([0])]
    for part in range(len(node.outputs)):
        bounds.append(rw.op.Add(bounds[-1], rw.op.Gather(given[0], [part])))
    return [rw.op.Slice(x, *span, [rw.attribute(node, "axis")]) for span in pairwise(bounds)]


def pad_on_all_axes(rw: Builder, node: ir.Node) -> Outputs:
    if optional_operand(node, 3) is None:
        return None
    x, pads = operands(node)[:2]
    axes = np.array(rw.attribute(node, "axes")) % rw.rank(x)
    places = np.concatenate([axes, axes + rw.rank(x)])
    full = rw.op.ScatterElements(np.zeros(2 * rw.rank(x), np.int64), places, pads)
    return rw.copy(node, x, full, node.inputs[2], None).outputs


def wrapping_pad(rw: Builder, node: ir.Node) -> Outputs:
    if rw.attribute(node, "mode") != "wrap":
        return None
    x, pads = operands(node)[:2]
    axes, fixed = rw.attribute(node, "axes") or range(rw.rank(x)), known(rw, pads)
    if fixed is None or (fixed < 0).any():  # What is cropped does not wrap around.
        x = rw.copy(node, x, rw.op.Min(pads, 0), mode=None).outputs[0]
        pads = rw.op.Max(pads, 0)
    for at, axis in enumerate(axes):
        if fixed is None or (fixed[at :: len(axes)] > 0).any():
            before, after = (rw.op.Gather(pads, side) for side in (at, at + len(axes)))
            size = length(rw, x, axis)
            places = rw.op.Range(rw.op.Neg(before), rw.op.Add(size, after), 1)
            x = rw.op.Gather(x, rw.op.Mod(places, size), axis=axis)
    return [x]


def resize_with_all_operands(rw: Builder, node: ir.Node) -> Outputs:
    given = (optional_operand(node, position) or np.zeros(0, np.float32) for position in (1, 2))
    return rw.copy(node, node.inputs[0], *given).outputs


def resize_on_all_axes(rw: Builder, node: ir.Node) -> Outputs:
    if (axes := rw.attribute(node, "axes")) is None:
        return None
    if rw.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Decline("it crops only some axes")
    x, sizes = operand(node), optional_operand(node, 3)
    unchanged = rw.op.Shape(x) if sizes else np.ones(rw.rank(x), np.float32)
    full = rw.op.ScatterElements(unchanged, np.array(axes) % rw.rank(x), sizes or node.inputs[2])
    return rw.copy(node, x, None, *((None, full) if sizes else (full,)), axes=None).outputs


def pool_without_dropped_window(rw: Builder, node: ir.Node) -> Outputs:
    """Older versions keep a last window that starts in the padding, though some runtimes do not."""
    if not rw.attribute(node, "ceil_mode"):
        return None
    extents, strides, _, after = _windows(rw, node)
    return pool_in_floor_mode(rw, node) if (after + strides > extents).any() else None


def average_pool_19(rw: Builder, node: ir.Node) -> Outputs:
    """Kernels for older versions count what overhangs the padding as padding too."""
    return pool_in_floor_mode(rw, node) if rw.attribute(node, "count_include_pad") else None


def pool_in_floor_mode(rw: Builder, node: ir.Node) -> Outputs:
    """The same windows at every size, by more padding at the end."""
    if not rw.attribute(node, "ceil_mode"):
        return None
    if rw.attribute(node, "auto_pad").startswith("SAME"):
        return rw.copy(node, ceil_mode=None).outputs
    [x], (extents, strides, before, after) = operands(node), _windows(rw, node)
    end = np.minimum(after + strides, extents) - 1
    changes = {"auto_pad": None, "ceil_mode": None}
    if rw.attribute(node, "count_include_pad"):  # The old padding counts, and the new does not.
        x = rw.op.Pad(x, [0, 0, *before, 0, 0, *after]) if before.any() or after.any() else x
        before, end, changes["count_include_pad"] = 0 * before, end - after, None
    if (end < rw.attribute(node, "kernel_shape")).all():
        return rw.copy(node, x, pads=np.concatenate([before, end]), **changes).outputs
    # ONNX Runtime takes no padding as long as the kernel, which a dilated one may need.
    if (end + 1 < strides).any() or node.op_type == "LpPool":
        raise Decline("its ceil_mode would need more padding than its kernel is long")
    pads = np.concatenate([before, end + 1 - strides])
    return rw.copy(node, x, pads=pads, **changes | {"ceil_mode": 1}).outputs


def _windows(rw: Builder, node: ir.Node) -> tuple[Array, Array, Array, Array]:
    """For each axis of a pool: the window's extent, the stride, and the pads before and after."""
    kernel = np.array(rw.attribute(node, "kernel_shape"))
    ones = np.ones_like(kernel)
    before, after = np.reshape(rw.attribute(node, "pads", [0] * 2 * len(kernel)), (2, -1))
    extents = (kernel - 1) * rw.attribute(node, "dilations", ones) + 1
    return extents, np.array(rw.attribute(node, "strides", ones)), before, after


def has_element(rw: Builder, node: ir.Node) -> Outputs:
    return None if operands(node) else [rw.value(np.array(False))]


def dft_20(rw: Builder, node: ir.Node) -> Outputs:
    return None if optional_operand(node, 2) else rw.copy(node, axis=-2).outputs


def attention_24(rw: Builder, node: ir.Node) -> Outputs:
    """It takes the lengths of its keys, and a mask that stops short of the last ones."""
    if optional_operand(node, 6):
        return function_body(rw, node)
    if (mask := optional_operand(node, 3)) is None:
        return None
    keys = [each for each in (node.inputs[1], optional_operand(node, 4)) if each is not None]
    if sum(rw.shape(each)[-2] for each in keys) == rw.shape(mask)[-1]:
        return None
    total = reduce(rw.op.Add, (length(rw, each, -2) for each in keys))
    pads = rw.op.Mul(rw.op.Sub(total, length(rw, mask, -1)), [0, 1])
    hidden = False if rw.dtype(mask) == ir.DataType.BOOL else -np.inf
    return rw.copy(node, *node.inputs[:3], rw.op.Pad(mask, pads, hidden, [-1])).outputs


def gemm_of_matrices(rw: Builder, node: ir.Node) -> Outputs:
    if rw.rank(operand(node)) != 2:
        return function_body(rw, node)
    return None if rw.attribute(node, "beta") else rw.copy(node, *node.inputs[:2], None).outputs


def indices_29(rw: Builder, node: ir.Node) -> Outputs:
    without("reduction", "mean")(rw, node)
    x, indices = operands(node)[:2]
    return rw.copy(node, x, cast(rw, indices, _INT64)).outputs


def label_encoder_4(rw: Builder, node: ir.Node) -> None:
    for kind in ("floats", "int64s", "strings"):
        keys = rw.attribute(node, f"keys_{kind}", ())
        if len(set(keys)) < len(keys) or any(key != key for key in keys):
            raise Decline("repeated keys and NaN are looked up differently there")
