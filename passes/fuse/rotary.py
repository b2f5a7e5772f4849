"""RotaryEmbedding: pairs of features (a, b) turned into (a cos - b sin, b cos + a sin).

A pair is a feature and the one half a head later, or, if interleaved, two neighbours.
"""

import math
from dataclasses import dataclass, replace

from graphopt import (
    Decline,
    Node,
    Pass,
    Pattern,
    Replacement,
    Rewriter,
    Value,
    exclusive,
    op,
    rule,
    used_by,
    value,
)
from graphopt.toolkit import VIEWS, axis_of

from ..common.reshaping import Shape, expanded, padded, reshaped
from .angles import halved
from .cores import obstacle
from .features import Features, before_views, features_of, half_of
from .heads import PACKED, SPLIT, Form, Operand, find_heads, shape_in


@dataclass(frozen=True)
class _Rotation:
    """`result` is `x` turned by the cosines and sines in `tables`, one of each for a pair."""

    x: Features
    interleaved: bool
    tables: list[Value]
    result: Value


def _joined(first: Pattern | str, second: Pattern | str) -> Pattern:
    """Two halves side by side, or stacked on a new last axis and flattened."""
    view = op(*VIEWS)
    stacked = op.Concat(view(first, ...) | first, view(second, ...) | second, name="concat")
    return op.Concat(first, second, name="concat") | view(stacked, ..., name="flatten")


_HINT = "rotary embedding"
_WITH_REST = used_by(exclusive("start"), value("whole", op.Concat("start", "rest", axis=-1)))
_MINUS_B = op.Neg("b") | op.Mul("b", -1)


@rule(op.Add(op.Mul("x", "cos"), op.Mul(_joined(_MINUS_B, "a"), "sin"), name="total"), hint=_HINT)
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
    tables = [halved(rw, table, interleaved) for table in (cos, sin)]
    rotation = _Rotation(features, interleaved, tables, total.outputs[0])
    return _fuse(rw, rotation, [x, a, b, cos, sin])


_FIRST = op.Sub(op.Mul("a", "cos"), op.Mul("b", "sin"))
_SECOND = op.Add(op.Mul("b", "cos"), op.Mul("a", "sin"))


@rule(_joined(_FIRST, _SECOND), hint=_HINT)
def rotate_halves(
    rw: Rewriter, a: Value, b: Value, cos: Value, sin: Value, concat: Node, flatten: Node | None
) -> Replacement:
    features, interleaved = _paired(rw, a, b, concat, flatten)
    if rw.rank(a) != len(features.shape):
        return Decline("the tables have an axis for the pairs")
    result = (flatten or concat).outputs[0]
    return _fuse(rw, _Rotation(features, interleaved, [cos, sin], result), [a, b, cos, sin])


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


def _fuse(rw: Rewriter, rotation: _Rotation, inputs: list[Value]) -> Replacement:
    if reason := _misfit(rw, rotation) or obstacle(rw, rotation.result, *inputs):
        return Decline(reason)
    form = _form(rw, rotation)
    x, result = _with_unturned_rest(rw, rotation.x, rotation.result)
    source, turned = x.draft(rw), len(rotation.x.indices)
    packed = _packed(rw, source, form)
    y = rw.op.RotaryEmbedding(
        packed or source,
        *(_cache(rw, table, turned // 2, form, source) for table in rotation.tables),
        num_heads=_sizes(rw, source, form)[1] if packed else None,
        interleaved=1 if rotation.interleaved else None,
        rotary_embedding_dim=None if turned == len(x.indices) else turned,
    )
    if packed and form == SPLIT:
        y = rw.op.Transpose(reshaped(rw, y, _sizes(rw, source, PACKED)), perm=PACKED)
    return {result: reshaped(rw, y, rw.shape(result), [source])}


def _misfit(rw: Rewriter, rotation: _Rotation) -> str | None:
    shape = (*rotation.x.shape[:-1], len(rotation.x.indices))
    if len(shape) not in (3, 4):
        return "the operator takes only three or four axes"
    has_more_axes = any(rw.rank(table) > len(shape) for table in rotation.tables)
    if has_more_axes or math.prod(rw.shape(rotation.result)) != math.prod(shape):
        return "the tables may broadcast the result"
    return None


def _form(rw: Rewriter, rotation: _Rotation) -> Form:
    """Whether the heads come before the positions. All heads must get the same angles."""
    if len(rotation.x.shape) == 3:
        return PACKED
    tables = [padded(rw.shape(table), 4) for table in rotation.tables]
    for form in (SPLIT, PACKED):
        is_fixed = isinstance(rotation.x.shape[form[1]], int)
        if is_fixed and all(shape[form[1]] == 1 for shape in tables):
            return form
    raise Decline("each head has angles of its own")


def _with_unturned_rest(rw: Rewriter, x: Features, result: Value) -> tuple[Features, Value]:
    """Take in the Concat that puts the rest of each head back, if only its start is turned."""
    found = rw.match(_WITH_REST, result)
    if found is None or rw.shape(result)[:-1] != x.shape[:-1]:
        return x, result
    rest = features_of(rw, found["rest"])
    head = replace(x, indices=range(x.indices.start, rest.indices.stop))
    fits = head[len(x.indices) :] == rest and len(head.indices) % 2 == 0
    return (head, found["whole"]) if fits else (x, result)


def _sizes(rw: Rewriter, source: Value, form: Form) -> Shape:
    """Batch, heads, length and depth."""
    shape = rw.shape(source)
    return tuple(shape[axis] for axis in form) if len(shape) == 4 else (shape[0], 1, *shape[1:])


def _packed(rw: Rewriter, source: Value, form: Form) -> Value | None:
    """The heads in three axes. Rotating before they are split lets Attention absorb the split."""
    if rw.rank(source) == 3:
        return source
    sizes, dtype = _sizes(rw, source, form), rw.dtype(source)
    for held in find_heads(rw, Operand(source, form), sizes[:2], sizes[1]):
        is_plain = held.ancestor.factor == 1 and rw.dtype(held.ancestor.value) == dtype
        if is_plain and held.sizes == sizes and held.lies_as(PACKED):
            return held.draft(rw, PACKED)
    return None if form == SPLIT else reshaped(rw, source, shape_in(PACKED, sizes))


def _cache(rw: Rewriter, table: Value, pairs: int, form: Form, source: Value) -> Value:
    """`table` at the full batch and length, which the kernels do not broadcast."""
    rank = rw.rank(source)
    axes = [axis for axis in range(rank) if rank == 3 or axis != form[1]]
    shape = tuple(padded(rw.shape(table), rank)[axis] for axis in axes)
    table = before_views(rw, table)
    if padded(rw.shape(table), 3) != shape:
        table = reshaped(rw, table, shape, [source])
    batch, _, length, _ = _sizes(rw, source, form)
    return expanded(rw, table, (batch, length, pairs), [source])


ROTARY = Pass(
    "fuse-rotary",
    [rotate_whole, rotate_halves],
    description="Write RotaryEmbedding for rotated pairs of features (opset 23)",
)
