"""Steps that move data about, with shapes computed the way exporters compute them."""

import itertools

import numpy as np
from hypothesis import strategies as st

from graphopt.testing.generator.sketch import (
    ONE,
    Shape,
    Sketch,
    Tensor,
    each,
    fixed,
    is_fixed,
    product,
    replaced,
)

_END = 2**63 - 1


def size_of(s: Sketch, x: Tensor, axis: int) -> str:
    """The length of an axis as a tensor of one element."""
    shape = s.raw("Shape", x)
    if s.either():
        return s.raw("Slice", shape, starts=[axis], ends=[axis + 1])
    return s.raw("Unsqueeze", s.raw("Gather", shape, s.from_either_end(axis, x.rank)), axes=[0])


def reshaped(s: Sketch, x: Tensor, shape: Shape, like: Tensor | None = None) -> Tensor:
    """Reshape `x`. Dynamic lengths but one must be lengths of `like`, which defaults to `x`."""
    like = like or x
    unknown = [axis for axis, n in enumerate(shape) if not is_fixed(n) and n not in like.shape]
    if not unknown and s.rarely(3):
        unknown = [s.between(0, len(shape) - 1)]
    entries: list[str | list[int]] = []
    for axis, length in enumerate(shape):
        if axis in unknown:
            entries.append([-1])
        elif x.shape[axis : axis + 1] == (length,) and s.either():
            entries.append([0])
        elif is_fixed(length):
            entries.append([length[0]])
        else:
            entries.append(size_of(s, like, like.shape.index(length)))
    if any(isinstance(entry, str) for entry in entries):
        return s.node("Reshape", x, s.raw("Concat", *entries, axis=0), to_shape=shape)
    return s.node("Reshape", x, [entry[0] for entry in entries], to_shape=shape)


def transposed(s: Sketch, x: Tensor, perm: list[int]) -> Tensor:
    return s.node("Transpose", x, perm=perm, to_shape=tuple(x.shape[axis] for axis in perm))


def transpose(s: Sketch, x: Tensor) -> Tensor:
    return transposed(s, x, s.draw(st.permutations(range(x.rank))))


def change_layout(s: Sketch, x: Tensor) -> Tensor | None:
    if x.rank < 3:
        return None
    last = x.rank - 1
    return transposed(s, x, [0, *range(2, x.rank), 1] if s.either() else [0, last, *range(1, last)])


def merge_axes(s: Sketch, x: Tensor) -> Tensor | None:
    if x.rank < 2:
        return None
    axis = s.between(0, x.rank - 2)
    return reshaped(
        s, x, (*x.shape[:axis], product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
    )


def split_axis(s: Sketch, x: Tensor) -> Tensor:
    axis = s.axis(x)
    factor = s.pick([k for k in (2, 3, 1) if all(n % k == 0 for n in x.shape[axis])])
    parts = [fixed(factor), each(lambda n: n // factor, x.shape[axis])]
    return reshaped(s, x, replaced(x.shape, axis, *(parts if s.either() else parts[::-1])))


def flatten(s: Sketch, x: Tensor) -> Tensor:
    axis = s.axis(x)
    shape = (product(x.shape[:axis]), product(x.shape[axis:]))
    return s.node("Flatten", x, axis=axis, to_shape=shape)


def unit_axis(s: Sketch, x: Tensor) -> Tensor:
    if ONE in x.shape and x.rank > 1 and not s.rarely(3):
        axis = s.pick([axis for axis, length in enumerate(x.shape) if length == ONE])
        return s.node(
            "Squeeze", x, axes=[s.from_either_end(axis, x.rank)], to_shape=replaced(x.shape, axis)
        )
    axis = s.between(0, x.rank)
    shape = (*x.shape[:axis], ONE, *x.shape[axis:])
    return s.node("Unsqueeze", x, axes=[s.from_either_end(axis, x.rank + 1)], to_shape=shape)


def _window(s: Sketch, x: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor | None:
    length = each(lambda n: len(range(n)[start:end:step]), x.shape[axis])
    if 0 in length:
        return None
    bounds = {"starts": [start], "ends": [end], "steps": None if step == 1 else [step]}
    shape = replaced(x.shape, axis, length)
    return s.node("Slice", x, axes=[s.from_either_end(axis, x.rank)], to_shape=shape, **bounds)


def window(s: Sketch, x: Tensor) -> Tensor | None:
    step = s.pick([1, 1, 1, 2, -1]) if s.opset >= 10 else 1
    if step < 0:
        return _window(s, x, s.axis(x), s.pick([-1, 2]), s.pick([-_END, 0]), step)
    start, end = s.pick([0, 1, 2, -1, -3]), s.pick([_END, 1, 2, 3, 5, -1, 2**31 - 1])
    return _window(s, x, s.axis(x), start, end, step)


def cut_and_join(s: Sketch, x: Tensor) -> Tensor | None:
    axis = s.axis(x)
    if (least := min(x.shape[axis])) < 2:
        return None
    cuts = sorted({s.between(1, least - 1) for _ in range(2)})
    bounds = itertools.pairwise([0, *cuts, _END])
    parts = [part for start, end in bounds if (part := _window(s, x, axis, start, end))]
    if is_fixed(x.shape[axis]) and s.either():
        sizes = [part.shape[axis][0] for part in parts]
        names = s.names("Split", x, outputs=len(parts), axis=axis, split=sizes)
        parts = [Tensor(name, part.shape) for name, part in zip(names, parts, strict=True)]
    parts = [s.node("Tanh", part) if s.rarely(3) else part for part in parts]
    return s.node("Concat", *(parts[::-1] if s.rarely(3) else parts), axis=axis, to_shape=x.shape)


def gather(s: Sketch, x: Tensor) -> Tensor:
    axis = s.axis(x)
    least = min(x.shape[axis])
    shape = s.pick([(), (1,), (2,), (1, 2)][x.rank == 1 :])
    indices = np.resize([s.between(-least * (s.opset >= 11), least - 1) for _ in range(2)], shape)
    result = replaced(x.shape, axis, *map(fixed, shape))
    return s.node("Gather", x, indices, axis=s.from_either_end(axis, x.rank), to_shape=result)


def unbind(s: Sketch, x: Tensor) -> Tensor | None:
    axis = s.axis(x)
    if x.rank == 1 or x.shape[axis] not in (fixed(2), fixed(3)):
        return None
    shape = replaced(x.shape, axis)
    parts = [s.node("Gather", x, i, axis=axis, to_shape=shape) for i in range(x.shape[axis][0])]
    if s.either():
        parts = [s.node("Unsqueeze", part, axes=[0], to_shape=(ONE, *shape)) for part in parts]
    return s.node("Sum", s.node("Sigmoid", parts[0]), *parts[1:])


def concat(s: Sketch, x: Tensor) -> Tensor:
    axis = s.axis(x)
    shape = replaced(x.shape, axis, each(lambda n: 2 * n, x.shape[axis]))
    return s.node("Concat", x, s.like(x), axis=s.from_either_end(axis, x.rank), to_shape=shape)


def pad(s: Sketch, x: Tensor) -> Tensor:
    mode = s.pick(["constant", "constant", "constant", "edge"])
    first = 2 if x.rank > 2 and not s.rarely() else 0
    before, after = ([s.between(0, 2) * (axis >= first) for axis in range(x.rank)] for _ in "ab")
    shape = tuple(
        each(lambda n, more: n + more, length, fixed(a + b))
        for length, a, b in zip(x.shape, before, after, strict=True)
    )
    fill = {"value" if s.opset < 11 else "constant_value": s.pick([None, 0.0, 0.0, 1.5])}
    return s.node("Pad", x, pads=before + after, mode=mode, to_shape=shape, **fill)


def expand(s: Sketch, x: Tensor) -> Tensor | None:
    if s.opset < 8:
        return None
    axis = s.axis(x)
    target = [size_of(s, x, at) if s.either() else [1] for at in range(x.rank)]
    shape = x.shape
    if shape[axis] == ONE:
        target[axis], shape = [3], replaced(shape, axis, fixed(3))
    return s.node("Expand", x, s.raw("Concat", *target, axis=0), to_shape=shape)


def tile(s: Sketch, x: Tensor) -> Tensor:
    axis = s.axis(x)
    shape = replaced(x.shape, axis, each(lambda n: 2 * n, x.shape[axis]))
    return s.node("Tile", x, [1 + (at == axis) for at in range(x.rank)], to_shape=shape)


STEPS = (
    *(transpose, change_layout, change_layout, merge_axes, split_axis, flatten, unit_axis),
    *(window, window, cut_and_join, gather, unbind, concat, pad, expand, tile),
)
