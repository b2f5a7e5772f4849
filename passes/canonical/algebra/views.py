"""Chains of Reshape, Flatten, Squeeze and Unsqueeze, which only give data another shape."""

from graphopt import Decline, Node, Replacement, Rewriter, Value, op, rule
from graphopt.toolkit import BROADCASTING, REDUCTIONS, UNARY, VIEWS

from ...common.axes import operand, padding, reduced_axes
from ...common.permutation import perm_of
from ...common.reshaping import viewed_as, without_ones
from ...common.uses import require_data, require_unshared

_VIEW_OR_TRANSPOSE = op(*VIEWS, "Transpose")


def _is_view(rw: Rewriter, node: Node) -> bool:
    """Whether `node` keeps the order of the elements, as does a Transpose of unit axes."""
    if node.op_type != "Transpose" or node.domain:
        return node.op_type in VIEWS and not node.domain
    shape = rw.shape(operand(node))
    long_axes = [axis for axis in perm_of(rw, node) if shape[axis] != 1]
    return long_axes == sorted(long_axes)


@rule(_VIEW_OR_TRANSPOSE(_VIEW_OR_TRANSPOSE("x", ..., name="inner"), ..., name="outer"))
def merge_views(rw: Rewriter, x: Value, inner: Node, outer: Node) -> Replacement:
    require_data(rw, outer.outputs[0])
    if not (_is_view(rw, inner) and _is_view(rw, outer)):
        return Decline("a Transpose reorders the elements")
    return viewed_as(rw, x, rw.shape(outer.outputs[0]))


@rule(op.Reshape(op(*VIEWS)("x", ...), "_", name="outer"))
def reshape_from_the_source(rw: Rewriter, x: Value, outer: Node) -> Replacement:
    """A Reshape looks at the shape of its input only where its target is 0."""
    require_data(rw, outer.outputs[0])
    (result,) = rw.copy(outer, x).outputs
    if rw.attribute(outer, "allowzero") or rw.shape(result) == rw.shape(outer.outputs[0]):
        return result
    return Decline("a 0 in the target may copy another size")


@rule(op(*VIEWS)(op(*REDUCTIONS)(name="reduction"), ..., name="view"))
def keep_or_drop_reduced_axes(rw: Rewriter, reduction: Node, view: Node) -> Replacement:
    require_unshared(rw, reduction)
    shape = rw.shape(view.outputs[0])
    axes, sizes = reduced_axes(rw, reduction), list(enumerate(rw.shape(operand(reduction))))
    if list(shape) == [1 if axis in axes else size for axis, size in sizes]:
        return rw.copy(reduction, keepdims=1).outputs[0]
    if list(shape) == [size for axis, size in sizes if axis not in axes]:
        return rw.copy(reduction, keepdims=0).outputs[0]
    return Decline("the view does more than keep or drop the reduced axes")


@rule(op(*VIEWS)(op(*UNARY, *BROADCASTING)(name="last"), ..., name="outer"))
def merge_views_across_elementwise(rw: Rewriter, last: Node, outer: Node) -> Replacement:
    """view(f(view(x))) is one view of f(x), if f treats all elements alike."""
    require_data(rw, outer.outputs[0])
    steps: list[tuple[Node, int]] = []
    node: Node | None = last
    while node is not None and node.op_type not in VIEWS:
        require_unshared(rw, node)
        steps.append((node, _only_tensor_operand(rw, node)))
        node = rw.producer(node.inputs[steps[-1][1]], *UNARY, *BROADCASTING, *VIEWS)
    if node is None:
        return Decline("no view precedes")
    require_unshared(rw, node)
    value = operand(node)
    for step, position in reversed(steps):
        value = rw.copy(step, *step.inputs[:position], value).outputs[0]
    return viewed_as(rw, value, rw.shape(outer.outputs[0]))


def _only_tensor_operand(rw: Rewriter, node: Node) -> int:
    if node.op_type in UNARY:
        return 0
    shapes = [rw.shape(operand(node, position)) for position in range(len(node.inputs))]
    positions = [position for position, shape in enumerate(shapes) if without_ones(shape)]
    if len(positions) != 1:
        raise Decline("it combines tensors")
    return positions[0]


@rule(op(*VIEWS)(op.Pad(op(*VIEWS)("x", ..., name="inner"), ..., name="pad"), ..., name="outer"))
def merge_views_across_pad(
    rw: Rewriter, x: Value, inner: Node, pad: Node, outer: Node
) -> Replacement:
    """A Pad can work on `x` itself if the view before it only adds or drops unit axes."""
    source, viewed = rw.shape(x), rw.shape(inner.outputs[0])
    before, after = padding(rw, pad)
    pads_a_unit_axis = any(
        n == 1 and (a or b) for n, a, b in zip(viewed, before, after, strict=True)
    )
    if without_ones(source) != without_ones(viewed) or pads_a_unit_axis or not source:
        return Decline("the padded axes are not axes of the source")
    if rw.attribute(pad, "axes") is not None:
        return Decline("the Pad lists its axes")
    require_unshared(rw, pad)
    pads = []
    for side in (before, after):
        amounts = (amount for amount, size in zip(side, viewed, strict=True) if size != 1)
        pads += [0 if size == 1 else next(amounts) for size in source]
    return viewed_as(rw, rw.copy(pad, x, pads=pads).outputs[0], rw.shape(outer.outputs[0]))
