"""Which entries of a wider tensor a value holds, through Slice, Split and Gather."""

from dataclasses import dataclass, field, replace

from graphopt import Decline, Node, Rewriter, Value, extractor, op, scalar, through, value
from graphopt.toolkit import VIEWS, axis_of, sliced_axes

from ..common.reshaping import Shape, reshaped

_VIEWED = through(op(*VIEWS)(value(shape=[...]), ...), "x")


@dataclass(frozen=True)
class Cut:
    """The `part` of one axis of `source`."""

    source: Value
    axis: int
    part: slice


@dataclass(frozen=True)
class Features:
    """The entries at `indices` along the last axis of `root`, when that is given `shape`."""

    root: Value
    shape: Shape
    indices: range
    # Values that the model already has, by the indices that they hold.
    holders: dict[range, Value] = field(default_factory=dict, compare=False)

    def __getitem__(self, part: slice) -> "Features":
        return replace(self, indices=self.indices[part])

    def draft(self, rw: Rewriter) -> Value:
        shape = (*self.shape[:-1], len(self.indices))
        if self.indices in self.holders:
            return reshaped(rw, self.holders[self.indices], shape)
        whole = reshaped(rw, self.root, self.shape)
        if shape == self.shape:
            return whole
        return rw.op.Slice(whole, starts=[self.indices.start], ends=[self.indices.stop], axes=[-1])


def features_of(rw: Rewriter, x: Value) -> Features:
    """`x` as a part of the widest tensor that it was cut from."""
    shape = rw.shape(x)
    if (cut := part_of.of(rw, x)) and cut.axis == rw.rank(cut.source) - 1:
        found = features_of(rw, cut.source)[cut.part]
    elif shape and isinstance(shape[-1], int):
        found = Features(before_views(rw, x), shape, range(shape[-1]))
    else:
        raise Decline("the size of a head is not fixed")
    return replace(found, holders=found.holders | {found.indices: x})


def half_of(rw: Rewriter, x: Value) -> Features:
    """Like `features_of`; also for one member of each pair, picked from an axis of size 2."""
    member = features_of(rw, before_views(rw, x))
    *leading, pairs, last = (1, *member.shape)
    if last == 2 and len(member.indices) == 1 and isinstance(pairs, int):
        whole = Features(member.root, (*leading[1:], 2 * pairs), range(2 * pairs))
        member = whole[member.indices.start :: 2]
    shape = (*member.shape[:-1], len(member.indices))
    return member if rw.shape(x) in (shape, (*shape, 1)) else features_of(rw, x)


def before_views(rw: Rewriter, x: Value) -> Value:
    found: Value = next(rw.matches(_VIEWED, x))["x"]
    return found


_CUTTING = op("Slice", "Split", "Gather")(value("source", shape=["*shape"]), ..., name="node")


@extractor(value("part", _CUTTING.any_output()))
def part_of(rw: Rewriter, part: Value, node: Node, source: Value, shape: Shape) -> Cut | None:
    """What `part` was cut from, if that was along one axis of fixed size, at fixed places."""
    if any(v is not None and rw.tensor(v) is None for v in node.inputs[1:]):
        return None
    axis, *others = sliced_axes(rw, node) if node.op_type == "Slice" else (axis_of(rw, node),)
    if others or not isinstance(size := shape[axis], int):
        return None
    if node.op_type == "Split":
        sizes = [rw.shape(each)[axis] for each in node.outputs[: node.outputs.index(part) + 1]]
        return Cut(source, axis, slice(sum(sizes[:-1]), sum(sizes)))
    if node.op_type == "Gather":
        index = scalar.of(rw, node.inputs[1])
        start = None if index is None else int(index) % size
        return None if start is None else Cut(source, axis, slice(start, start + 1))
    (start,), (end,) = rw.attribute(node, "starts"), rw.attribute(node, "ends")
    (step,) = rw.attribute(node, "steps") or (1,)
    return Cut(source, axis, slice(start, end, step)) if step > 0 else None
