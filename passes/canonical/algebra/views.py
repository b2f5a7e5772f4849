"""Chains of Reshape, Flatten, Squeeze and Unsqueeze, which only give data another shape."""

from typing import NamedTuple

from graphopt import (
    Decline,
    Dim,
    Node,
    Path,
    Pattern,
    Replacement,
    Rewriter,
    Value,
    constraint,
    exclusive,
    extractor,
    op,
    rule,
    through,
    used_by,
    value,
)
from graphopt.toolkit import (
    BROADCASTING,
    REDUCTIONS,
    UNARY,
    VIEWS,
    from_front,
    padding,
    perm_of,
    reduced_axes,
)

from ...common.reshaping import viewed_as, without_ones
from ...common.uses import data

_VIEW = op(*VIEWS)


@extractor(op.Transpose(value("x", shape=["*shape"]), name="node"), operands=["x"])
def _idle_transpose(rw: Rewriter, shape: tuple[Dim, ...], node: Node) -> bool:
    """It moves only unit axes, and so is a view too."""
    long_axes = [axis for axis in perm_of(rw, node) if shape[axis] != 1]
    if long_axes != sorted(long_axes):
        raise Decline("a Transpose reorders the elements")
    return True


def _any_view(x: Pattern | str) -> Pattern:
    return _VIEW(x, ...) | _idle_transpose("_", x)


@constraint("runtimes take it for a GroupNorm, which gives the shape of this view's input")
def _outside_group_norm(rw: Rewriter, view: Value) -> bool:
    return rw.match(used_by("_", op("InstanceNormalization")), view) is None


@rule(_outside_group_norm(data(value("y", _any_view(_any_view("x"))))))
def merge_views(rw: Rewriter, x: Value, y: Value) -> Replacement:
    return viewed_as(rw, x, rw.shape(y))


@rule(_outside_group_norm(data(op.Reshape(_VIEW("x", ...), "_", name="outer"))))
def reshape_from_the_source(rw: Rewriter, x: Value, outer: Node) -> Replacement:
    """A Reshape looks at the shape of its input only where its target is 0."""
    (result,) = rw.copy(outer, x).outputs
    if rw.attribute(outer, "allowzero") or rw.shape(result) == rw.shape(outer.outputs[0]):
        return result
    return Decline("a 0 in the target may copy another size")


@rule(value("y", _VIEW(exclusive(op(*REDUCTIONS)("x", ..., name="reduction")), ...)))
def keep_or_drop_reduced_axes(rw: Rewriter, x: Value, reduction: Node, y: Value) -> Replacement:
    axes, sizes = reduced_axes(rw, reduction), list(enumerate(rw.shape(x)))
    if list(rw.shape(y)) == [1 if axis in axes else size for axis, size in sizes]:
        return rw.copy(reduction, keepdims=1).outputs[0]
    if list(rw.shape(y)) == [size for axis, size in sizes if axis not in axes]:
        return rw.copy(reduction, keepdims=0).outputs[0]
    return Decline("the view does more than keep or drop the reduced axes")


_SQUEEZED = exclusive(op.Squeeze(value("x", shape=["*shape"]), ..., name="squeeze"))
_OVER_SEVERAL_AXES = op(*(name for name in REDUCTIONS if name.startswith("Reduce")))


@rule(value("y", _OVER_SEVERAL_AXES(_SQUEEZED, ..., name="reduction")))
def reduce_without_squeezing(
    rw: Rewriter, x: Value, shape: tuple[Dim, ...], squeeze: Node, reduction: Node, y: Value
) -> Replacement:
    """A squeezed axis is reduced too, or it stands in for one that the reduction keeps."""
    if rw.match(used_by("_", _VIEW), y):
        return Decline("the view after it goes first")
    squeezed = from_front(rw, rw.attribute(squeeze, "axes", ()), x)
    others = [axis for axis in range(len(shape)) if axis not in squeezed]
    reduced = [others[axis] for axis in reduced_axes(rw, reduction)]
    for axes in (sorted(reduced), sorted([*reduced, *squeezed])) if squeezed and reduced else ():
        if list(rw.shape(y)) == [size for axis, size in enumerate(shape) if axis not in axes]:
            return rw.node(reduction.op_type, x, axes=axes, keepdims=0).outputs[0]
    return Decline("no one reduction gives that shape")


class _Uniform(NamedTuple):
    x: Value


@extractor(op(*BROADCASTING)(name="node"), operands=["x"])
def _with_scalars(rw: Rewriter, node: Node) -> _Uniform:
    tensors = [x for x in filter(None, node.inputs) if without_ones(rw.shape(x))]
    if len(tensors) != 1:
        raise Decline("it combines tensors")
    return _Uniform(*tensors)


_UNIFORM = exclusive(op(*UNARY) | _with_scalars("_", "previous"))
_APPLIED = through(_UNIFORM, exclusive(_VIEW("x", ...)), name="f", at_least=1)


@rule(data(value("y", _VIEW(_APPLIED, ...))))
def merge_views_across_elementwise(rw: Rewriter, x: Value, f: Path, y: Value) -> Replacement:
    """view(f(view(x))) is one view of f(x), if f treats all elements alike."""
    return viewed_as(rw, f.redraft(rw, x), rw.shape(y))


_PADDED = op.Pad(value("_", _VIEW("x", ...), shape=["*viewed"]), ..., name="pad", axes=None)


@rule(value("y", _VIEW(exclusive(_PADDED), ...)))
def merge_views_across_pad(
    rw: Rewriter, x: Value, viewed: tuple[Dim, ...], pad: Node, y: Value
) -> Replacement:
    """A Pad can work on `x` itself if the view before it only adds or drops unit axes."""
    source = rw.shape(x)
    before, after = padding(rw, pad)
    pads_a_unit_axis = any(
        n == 1 and (a or b) for n, a, b in zip(viewed, before, after, strict=True)
    )
    if without_ones(source) != without_ones(viewed) or pads_a_unit_axis or not source:
        return Decline("the padded axes are not axes of the source")
    pads = []
    for side in (before, after):
        amounts = (amount for amount, size in zip(side, viewed, strict=True) if size != 1)
        pads += [0 if size == 1 else next(amounts) for size in source]
    return viewed_as(rw, rw.copy(pad, x, pads=pads).outputs[0], rw.shape(y))
