"""How standard operators work on values whose channels, axis 1, have been moved to the end.

Most only get other settings. Those listed here become what CUDA has a sound kernel for.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphopt import DataType, Decline, Node, Rewriter, Value
from graphopt.toolkit import crossing_of, from_front, operand, reduced_axes

from ..common.permutation import Perm, Step, inverse, is_identity, permute, step_through

_TERMS_IN_A_SHORT_SUM = 256


def to_last(rank: int) -> Perm:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


def channels_last_step(
    rw: Rewriter, nodes: list[Node], draft: Callable[..., Sequence[Value]], long_sum: bool = False
) -> Step:
    """`draft` takes the first input, and gives the results, with their channels last."""
    ends = operand(nodes[0]), nodes[-1].outputs[0]
    perm, outgoing = (to_last(rw.rank(value)) for value in ends)
    return Step(nodes, draft, perm, outgoing, long_sum=long_sum)


def step_for(rw: Rewriter, node: Node, _: Perm) -> Step | None:
    """How `node` can do its work with the channels last, or None."""
    try:
        return None if node.domain else _SPECIAL.get(node.op_type, _as_it_is)(rw, node)
    except Decline:
        return None


def _as_it_is(rw: Rewriter, node: Node) -> Step | None:
    rank = max((rw.rank(value) for value in node.inputs if value is not None), default=0)
    crossing = crossing_of(rw, node)
    if crossing is None or (step := step_through(rw, node, crossing, to_last(rank))) is None:
        return None
    is_layout = is_identity(step.outgoing) or step.outgoing == to_last(len(step.outgoing))
    return step if is_layout else None


def _shape(rw: Rewriter, node: Node) -> Step:
    start, end = rw.attribute(node, "start"), rw.attribute(node, "end")
    axes = np.array(inverse(to_last(rw.rank(operand(node))))[start:end], np.int64)
    return channels_last_step(rw, [node], lambda x: [rw.op.Gather(rw.op.Shape(x), rw.value(axes))])


def _global_pool(rw: Rewriter, node: Node) -> Step:
    axes = range(2, rw.rank(operand(node)))
    if node.op_type == "GlobalAveragePool":
        return _sum_by_axis(rw, node, "ReduceMean", axes)
    return channels_last_step(
        rw, [node], lambda x: [rw.op.ReduceMax(x, axes=[axis - 1 for axis in axes])]
    )


def _sum(rw: Rewriter, node: Node) -> Step | None:
    axes = reduced_axes(rw, node)
    if len(axes) < 2 or min(axes) < 2 or not rw.dtype(operand(node)).is_floating_point():
        return _as_it_is(rw, node)
    return _sum_by_axis(rw, node, node.op_type, axes)


def _sum_by_axis(rw: Rewriter, node: Node, op_type: str, axes: Sequence[int]) -> Step:
    """Ahead of the channels, terms may be added one by one, and a long sum would lose digits."""
    shape, keepdims = rw.shape(operand(node)), rw.attribute(node, "keepdims", 1)
    terms = math.prod(shape[axis] for axis in axes)
    moved = sorted(axis - 1 for axis in axes)
    is_short = isinstance(terms, int) and terms <= _TERMS_IN_A_SHORT_SUM

    dtype = rw.dtype(operand(node))

    def draft(x: Value) -> list[Value]:
        # CUDA's pooling sums in float32, but its reductions overflow in float16.
        is_widened = dtype == DataType.FLOAT16 and node.op_type != op_type
        x = rw.op.Cast(x, to=DataType.FLOAT) if is_widened else x
        for group in [moved] if is_short else [[axis] for axis in reversed(moved)]:
            x = rw.node(op_type, x, axes=group, keepdims=keepdims).outputs[0]
        return [rw.op.Cast(x, to=dtype) if is_widened else x]

    return channels_last_step(rw, [node], draft, long_sum=not is_short)


def _batch_norm(rw: Rewriter, node: Node) -> Step | None:
    arrays = [rw.constant(value) for value in node.inputs[1:]]
    known = [array.astype(np.float64) for array in arrays if array is not None and array.ndim == 1]
    if len(known) != 4 or len(node.outputs) > 1 or rw.attribute(node, "training_mode"):
        return None
    scale, shift, mean, variance = known
    dtype = rw.dtype(operand(node)).numpy()
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + rw.attribute(node, "epsilon"))
        stored = np.array([factor, shift - mean * factor]).astype(dtype)
    if not np.isfinite(stored).all():
        return None
    return channels_last_step(rw, [node], lambda x: [rw.op.Add(rw.op.Mul(x, stored[0]), stored[1])])


def _spatial_unsqueeze(rw: Rewriter, node: Node) -> Step | None:
    """New axes of positions go ahead of the channels."""
    axes = from_front(rw, rw.attribute(node, "axes"), node.outputs[0])
    if min(axes, default=0) < 2:
        return _as_it_is(rw, node)
    moved = [axis - 1 for axis in axes]
    return channels_last_step(rw, [node], lambda x: rw.copy(node, x, axes=moved).outputs)


def _spatial_reshape(rw: Rewriter, node: Node) -> Step | None:
    """A Reshape that only regroups positions, as on the way into attention and out of it."""
    before, after = rw.shape(operand(node)), rw.shape(node.outputs[0])
    if min(len(before), len(after)) < 3 or before[:2] != after[:2]:
        return None
    perm = to_last(len(after))
    sizes = [size if isinstance(size, int) else -1 for size in permute(after, perm)[1:]]
    if sizes.count(-1) <= 1 and 0 not in sizes:
        return channels_last_step(rw, [node], lambda x: [rw.op.Reshape(x, [0, *sizes])])
    # A 0 copies the size at its own position, which is another one afterwards.
    asked = rw.shapes.contents(operand(node, 1))
    if asked is None or 0 in asked[1:]:
        return None
    return channels_last_step(
        rw, [node], lambda x: rw.copy(node, x, _reordered(rw, operand(node, 1), perm)).outputs
    )


def _resize(rw: Rewriter, node: Node) -> Step | None:
    """Only "nearest": CUDA interpolates over the last axes (cuda/tensor/resize_impl.cu)."""
    crops = rw.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if rw.attribute(node, "mode") != "nearest" or crops:
        return None
    has_sizes = len(node.inputs) == 4 and node.inputs[3] is not None
    if has_sizes and rw.attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    name, position = ("sizes", 3) if has_sizes else ("scales", 2 if rw.opset > 10 else 1)
    perm = to_last(rank := rw.rank(operand(node)))
    axes = from_front(rw, rw.attribute(node, "axes", ()), operand(node))

    def draft(x: Value) -> Sequence[Value]:
        given, order = operand(node, position), perm
        if axes:
            # List every axis: ONNX Runtime's optimizer breaks `axes` next to a Transpose.
            unchanged = rw.op.Shape(x) if has_sizes else np.ones(rank)
            given = rw.op.Concat(unchanged, given, axis=0)
            order = tuple(rank + axes.index(a) if a in axes else at for at, a in enumerate(perm))
        return rw.copy(node, x, axes=None, **{name: _reordered(rw, given, order)}).outputs

    return channels_last_step(rw, [node], draft)


def _reordered(rw: Rewriter, vector: Value, order: Sequence[int]) -> Value:
    if (array := rw.constant(vector)) is not None:
        return rw.value(array[list(order)])
    return rw.op.Gather(vector, rw.value(order))


_SPECIAL: Mapping[str, Callable[[Rewriter, Node], Step | None]] = {
    "BatchNormalization": _batch_norm,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "ReduceMean": _sum,
    "ReduceSum": _sum,
    "Reshape": _spatial_reshape,
    "Resize": _resize,
    "Shape": _shape,
    "Upsample": lambda *_: None,
    "Unsqueeze": _spatial_unsqueeze,
}
