"""Operators, and uses of them, that an older opset lacks, in terms of those that it has."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from graphopt.graph.builder import Builder
from graphopt.graph.decline import Decline

Values = Sequence[ir.Value]
_END = np.iinfo(np.int64).max


def _operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _or_equal(rw: Builder, node: ir.Node) -> Values:
    strict = rw.node(node.op_type.removesuffix("OrEqual"), *node.inputs).outputs[0]
    return [rw.op.Or(strict, rw.op.Equal(*node.inputs))]


def _celu(rw: Builder, node: ir.Node) -> Values:
    alpha = rw.attribute(node, "alpha")
    return [rw.op.Mul(rw.op.Elu(rw.op.Div(node.inputs[0], alpha)), alpha)]


def _hard_swish(rw: Builder, node: ir.Node) -> Values:
    return [rw.op.Mul(node.inputs[0], rw.op.HardSigmoid(node.inputs[0], alpha=1 / 6))]


def _swish(rw: Builder, node: ir.Node) -> Values:
    gate = rw.op.Sigmoid(rw.op.Mul(node.inputs[0], rw.attribute(node, "alpha")))
    return [rw.op.Mul(node.inputs[0], gate)]


def _cast_like(rw: Builder, node: ir.Node) -> Values:
    return [rw.op.Cast(node.inputs[0], to=rw.dtype(node.outputs[0]))]


def _trilu(rw: Builder, node: ir.Node) -> Values:
    x, *shift = _operands(node)
    sizes = rw.op.Shape(x)
    rows, columns = (rw.op.Range(0, rw.op.Gather(sizes, rw.rank(x) - at), 1) for at in (2, 1))
    diagonal = rw.op.Unsqueeze(rw.op.Add(rows, *shift) if shift else rows, axes=[1])
    is_cut = (rw.op.Less if rw.attribute(node, "upper") else rw.op.Greater)(columns, diagonal)
    if rw.dtype(x) == ir.DataType.BOOL:
        return [rw.op.And(rw.op.Not(is_cut), x)]
    return [rw.op.Where(is_cut, np.zeros((), rw.dtype(x).numpy()), x)]


def _part_of_shape(rw: Builder, node: ir.Node) -> Values | None:
    start, end = rw.attribute(node, "start"), rw.attribute(node, "end", _END)
    if (start, end) == (0, _END):
        return None
    return [rw.op.Slice(rw.op.Shape(node.inputs[0]), [start], [end])]


def _along_last_axis(rw: Builder, node: ir.Node) -> Values | None:
    [x], axis = _operands(node), rw.attribute(node, "axis")
    if axis == -1 or axis == rw.rank(x) - 1:
        return None
    swap = list(range(rw.rank(x)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    moved = rw.copy(node, rw.op.Transpose(x, perm=swap), axis=-1).outputs[0]
    return [rw.op.Transpose(moved, perm=swap)]


def _reshape_without_wildcard(rw: Builder, node: ir.Node) -> Values | None:
    """Without `allowzero`, a -1 cannot be worked out beside an empty axis."""
    x, target = _operands(node)
    asked, sizes = rw.shapes.contents(target) or (), rw.shapes.shape(node.outputs[0]) or ()
    if not rw.attribute(node, "allowzero") or -1 not in asked or len(sizes) != len(asked):
        return None
    if not isinstance(size := sizes[asked.index(-1)], int):
        return None
    return [rw.op.Reshape(x, rw.op.Add(target, [(size + 1) * (item == -1) for item in asked]))]


def _uneven_split(rw: Builder, node: ir.Node) -> Values | None:
    [x, *given], parts = _operands(node), len(node.outputs)
    shape = rw.shapes.shape(x)
    length = shape and shape[rw.attribute(node, "axis")]
    if given or not isinstance(length, int) or length % parts == 0:
        return None
    most = -(-length // parts)
    sizes = [most] * (parts - 1) + [length - most * (parts - 1)]
    return rw.copy(node, x, sizes, num_outputs=None).outputs


def _integer_extreme(rw: Builder, node: ir.Node) -> Values | None:
    result, *others = _operands(node)
    if rw.dtype(result).is_floating_point():
        return None
    for other in others:
        wins = (rw.op.Greater if node.op_type == "Max" else rw.op.Less)(other, result)
        result = rw.op.Where(wins, other, result)
    return [result]


def _integer_clip(rw: Builder, node: ir.Node) -> Values | None:
    x, low, high = [*node.inputs, None, None][:3]
    if x is None or rw.dtype(x).is_floating_point():
        return None
    x = rw.op.Max(x, low) if low else x
    return [rw.op.Min(x, high) if high else x]


def _mixed_power(rw: Builder, node: ir.Node) -> Values | None:
    base, exponent = _operands(node)
    if rw.dtype(base) == rw.dtype(exponent) or not rw.dtype(base).is_floating_point():
        return None
    return [rw.op.Pow(base, rw.op.Cast(exponent, to=rw.dtype(base)))]


def _pad_on_all_axes(rw: Builder, node: ir.Node) -> Values | None:
    if not any(node.inputs[3:]):
        return None
    x = _operands(node)[0]
    pads = np.zeros((2, rw.rank(x)), np.int64)
    pads[:, list(rw.attribute(node, "axes"))] = np.reshape(rw.attribute(node, "pads"), (2, -1))
    return rw.copy(node, x, pads.ravel(), node.inputs[2], None).outputs


def _resize_on_all_axes(rw: Builder, node: ir.Node) -> Values | None:
    if (axes := rw.attribute(node, "axes")) is None:
        return None
    if rw.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Decline("it crops only some axes")
    x, has_sizes = _operands(node)[0], any(node.inputs[3:])
    rank = rw.rank(x)
    unchanged = rw.op.Shape(x) if has_sizes else np.ones(rank)
    both = rw.op.Concat(unchanged, node.inputs[3 if has_sizes else 2], axis=0)
    order = np.arange(rank)
    order[list(axes)] = rank + np.arange(len(axes))
    full = rw.op.Gather(both, order)
    return rw.copy(node, x, None, *((None, full) if has_sizes else (full,)), axes=None).outputs


# Each with the opset before which it is needed. A spelling answers None if the node may stay.
SPELLINGS: dict[str, tuple[int, Callable[[Builder, ir.Node], Values | None]]] = {
    "Celu": (12, _celu),
    "Clip": (12, _integer_clip),
    "Pow": (12, _mixed_power),
    **dict.fromkeys(("Max", "Min"), (12, _integer_extreme)),
    **dict.fromkeys(("GreaterOrEqual", "LessOrEqual"), (12, _or_equal)),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), (13, _along_last_axis)),
    "HardSwish": (14, _hard_swish),
    "Reshape": (14, _reshape_without_wildcard),
    "Trilu": (14, _trilu),
    "CastLike": (15, _cast_like),
    "Shape": (15, _part_of_shape),
    "Pad": (18, _pad_on_all_axes),
    "Resize": (18, _resize_on_all_axes),
    "Split": (18, _uneven_split),
    "Swish": (24, _swish),
}
