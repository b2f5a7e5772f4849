"""RotaryEmbedding: pairs of features (a, b) turned into (a cos - b sin, b cos + a sin).

A pair is a feature and the one half a head later, or, if interleaved, two neighbours.
"""

import math
from dataclasses import dataclass, replace

from graphopt import Decline, Node, Pass, Pattern, Replacement, Rewriter, Value, op, rule

from ..algebra.axes import axis_of, operand
from ..algebra.operators import VIEWS
from .common import FLOATS, next_node, obstacle, propose, require_operator
from .features import Features, before_views, features_of, half_of, is_doubled
from .heads import PACKED, SPLIT, Form, Operand, find_heads
from .sizes import Shape, expanded, padded, reshaped


@dataclass(frozen=True)
class _Rotation:
    x: Features
    interleaved: bool
    cos: Value
    sin: Value
    result: Value


def _joined(first: Pattern | str, second: Pattern | str) -> Pattern:
    """Two halves side by side, or stacked on a new last axis and flattened."""
    view = op(*VIEWS)
    stacked = op.Concat(view(first, ...) | first, view(second, ...) | second, name="concat")
    return op.Concat(first, second, name="concat") | view(stacked, ..., name="flatten")


_MINUS_B = op.Neg("b") | op.Mul("b", -1)


@rule(op.Add(op.Mul("x", "cos"), op.Mul(_joined(_MINUS_B, "a"), "sin"), name="total"))
def rotate_whole(
    rw: Rewriter,
    x: Value,
    a: Value,
    b: Value,
    cos: Value,
    sin: Value,
    concat: Node,
    flatten: Node | None,
    total: Node,
) -> Replacement:
    """x cos + (-b, a) sin, in which the tables hold every angle twice."""
    features, interleaved = _paired(rw, a, b, concat, flatten)
    if features != features_of(rw, x):
        return Decline("the halves are not those of the other term")
    if not all(is_doubled(rw, table, interleaved) for table in (cos, sin)):
        return Decline("the two features of a pair may get different angles")
    return _fuse(rw, _Rotation(features, interleaved, cos, sin, total.outputs[0]), [x, a, b])


_FIRST = op.Sub(op.Mul("a", "cos"), op.Mul("b", "sin"))
_SECOND = op.Add(op.Mul("b", "cos"), op.Mul("a", "sin"))


@rule(_joined(_FIRST, _SECOND))
def rotate_halves(
    rw: Rewriter, a: Value, b: Value, cos: Value, sin: Value, concat: Node, flatten: Node | None
) -> Replacement:
    features, interleaved = _paired(rw, a, b, concat, flatten)
    if rw.rank(a) != len(features.shape):
        return Decline("the tables have an axis for the pairs")
    result = (flatten or concat).outputs[0]
    return _fuse(rw, _Rotation(features, interleaved, cos, sin, result), [a, b])


def _paired(
    rw: Rewriter, a: Value, b: Value, concat: Node, flatten: Node | None
) -> tuple[Features, bool]:
    """The features that `a` and `b` are the halves of, and whether they are interleaved."""
    first, second = half_of(rw, a), half_of(rw, b)
    pairs, start = len(first.indices), first.indices.start
    whole = replace(first, indices=range(start, start + 2 * pairs))
    leading, joined = whole.shape[:-1], rw.shape(concat.outputs[0])
    if pairs and axis_of(rw, concat) == len(joined) - 1:
        if flatten is None and (first, second) == (whole[:pairs], whole[pairs:]):
            return whole, False
        is_stacked = flatten is not None and joined == (*leading, pairs, 2)
        if is_stacked and (first, second) == (whole[::2], whole[1::2]):
            return whole, True
    raise Decline("the two parts are not joined as they were cut")


def _fuse(rw: Rewriter, rotation: _Rotation, parts: list[Value]) -> Replacement:
    x, result = rotation.x, rotation.result
    turned = len(x.indices)
    if len(x.shape) not in (3, 4) or rw.dtype(result) not in FLOATS:
        return Decline("the operator takes no tensor of this rank or type")
    if any(rw.rank(table) > len(x.shape) for table in (rotation.cos, rotation.sin)):
        return Decline("the tables have more axes than the heads")
    if reason := obstacle(rw, result, *parts, rotation.cos, rotation.sin):
        return Decline(reason)
    if not _is_not_broadcast(rw, rotation):
        return Decline("the tables may broadcast the result")
    form = _form(rw, rotation)
    require_operator(rw, "RotaryEmbedding")
    x, result = _with_unturned_rest(rw, x, result)
    source = x.draft(rw)
    shape = rw.shape(source)
    sizes = tuple(shape[axis] for axis in form) if len(shape) == 4 else (shape[0], 1, *shape[1:])
    packed = _packed(rw, source, form, sizes)
    fused = rw.node(
        "RotaryEmbedding",
        packed or source,
        *(_cache(rw, rotation, table, form, source) for table in (rotation.cos, rotation.sin)),
        num_heads=sizes[1] if packed else None,
        interleaved=1 if rotation.interleaved else None,
        rotary_embedding_dim=None if turned == shape[-1] else turned,
    )
    y = fused.outputs[0]
    if packed and form == SPLIT:
        y = rw.op.Transpose(reshaped(rw, y, tuple(shape[axis] for axis in PACKED)), perm=PACKED)
    return propose(rw, fused, {result: reshaped(rw, y, rw.shape(result), [source])})


def _is_not_broadcast(rw: Rewriter, rotation: _Rotation) -> bool:
    return math.prod(rw.shape(rotation.result)) == math.prod(rotation.x.shape[:-1]) * len(
        rotation.x.indices
    )


def _form(rw: Rewriter, rotation: _Rotation) -> Form:
    """Whether the heads come before the positions. All heads must get the same angles."""
    if len(rotation.x.shape) == 3:
        return PACKED
    tables = [padded(rw.shape(table), 4) for table in (rotation.cos, rotation.sin)]
    for form in (SPLIT, PACKED):
        is_fixed = isinstance(rotation.x.shape[form[1]], int)
        if is_fixed and all(shape[form[1]] == 1 for shape in tables):
            return form
    raise Decline("each head has angles of its own")


def _with_unturned_rest(rw: Rewriter, x: Features, result: Value) -> tuple[Features, Value]:
    """Take in the Concat that puts the rest of each head back, if only its start is turned."""
    concat = next_node(rw, result, "Concat")
    if concat is None or len(concat.inputs) != 2 or concat.inputs[0] is not result:
        return x, result
    if rw.shape(result)[:-1] != x.shape[:-1] or axis_of(rw, concat) != len(x.shape) - 1:
        return x, result
    rest = features_of(rw, operand(concat, 1))
    head = replace(x, indices=range(x.indices.start, rest.indices.stop))
    fits = head[len(x.indices) :] == rest and len(head.indices) % 2 == 0
    return (head, concat.outputs[0]) if fits else (x, result)


def _packed(rw: Rewriter, source: Value, form: Form, sizes: Shape) -> Value | None:
    """The heads in three axes. Rotating before they are split lets Attention absorb the split."""
    if rw.rank(source) == 3:
        return source
    found = find_heads(rw, Operand(source, form), sizes[:2], sizes[1])
    dtype = rw.dtype(source)
    plain = [
        h
        for h in found
        if h.ancestor.factor == 1 and h.sizes == sizes and rw.dtype(h.ancestor.value) == dtype
    ]
    if not plain:
        raise Decline("its input is empty")
    best = min(plain, key=lambda heads: heads.cost(rw, PACKED))
    return best.draft(rw, PACKED) if form == PACKED or best.cost(rw, PACKED) < 0 else None


def _cache(rw: Rewriter, rotation: _Rotation, table: Value, form: Form, source: Value) -> Value:
    """One angle for each pair, at the full batch and length, which the kernels do not broadcast."""
    rank, pairs = rw.rank(source), len(rotation.x.indices) // 2
    axes = [axis for axis in range(rank) if rank == 3 or axis != form[1]]
    shape = tuple(padded(rw.shape(table), rank)[axis] for axis in axes)
    earlier = before_views(rw, table)
    if padded(rw.shape(earlier), 3) == shape:
        table = earlier
    elif padded(rw.shape(table), 3) != shape:
        table = reshaped(rw, table, shape)
    if shape[-1] == 2 * pairs:
        end, steps = (2 * pairs, [2]) if rotation.interleaved else (pairs, None)
        table = rw.op.Slice(table, starts=[0], ends=[end], axes=[-1], steps=steps)
    return expanded(rw, table, (*(rw.shape(source)[axis] for axis in axes[:2]), pairs), [source])


ROTARY = Pass(
    "fuse-rotary",
    [rotate_whole, rotate_halves],
    description="Write RotaryEmbedding for rotated pairs of features (opset 23)",
)
