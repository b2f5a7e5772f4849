"""Shapes for a region's inputs beyond those of real runs."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from graphopt.check.domains import size_constants
from graphopt.check.region import Region
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import nested
from graphopt.graph.shapes import Dim, Shapes
from graphopt.ort.arrays import Shape

Layout = tuple[Shape, ...]

_ODD, _EVEN = (3, 5, 7, 9, 11), (2, 4, 6, 8, 10)
_WITHOUT_REAL_RUNS = ((16, 24, 32), (8,), (64,))
_LARGEST_SIZE = 8192
_LARGE_SYMBOLS = 3
_ELEMENTS = 1 << 18
_ELEMENTS_WITHOUT_REAL_RUNS = 1 << 24
_UNREAD_ELEMENTS = 1 << 25


def symbolic_layouts(region: Region, shapes: Shapes, *, only_source: bool) -> list[Layout]:
    """Layouts from the inputs' symbolic shapes: odd, even, ones, and large sizes."""
    known = [shapes.shape(value) for value in region.inputs]
    dims = [shape for shape in known if shape is not None]
    if len(dims) < len(known):
        return _guessed_layouts(region, shapes) if only_source else []
    budget = _ELEMENTS_WITHOUT_REAL_RUNS if only_source else _ELEMENTS
    budgets = [_UNREAD_ELEMENTS if v in region.shape_only else budget for v in region.inputs]
    layouts = (_evaluated(dims, sizes) for sizes in _assignments(region, dims, shapes, only_source))
    return [
        layout
        for layout in dict.fromkeys(layouts)
        if layout is not None
        and all(math.prod(s) <= most for s, most in zip(layout, budgets, strict=True))
    ]


def _assignments(
    region: Region, dims: Sequence[Sequence[Dim]], shapes: Shapes, only_source: bool
) -> Iterator[dict[str, int]]:
    dynamic = (dim for shape in dims for dim in shape if not isinstance(dim, int))
    least = {name: shapes.minimum(name) for dim in dynamic for name in sorted(dim.symbols)}

    def from_ladder(ladder: Sequence[int]) -> dict[str, int]:
        pairs = zip(least, itertools.cycle(ladder))
        return {name: size + least[name] // 2 * 2 for name, size in pairs}

    yield from_ladder(_ODD)
    yield from_ladder(_EVEN)
    yield from_ladder((1,))
    constants = size_constants(nested([*region.old_nodes, *region.new_nodes]), _LARGEST_SIZE)
    for name in list(least)[:_LARGE_SYMBOLS]:
        yield from_ladder(_ODD) | {name: max(least[name], 1)}
        if constants and constants[-1] > 1:
            yield from_ladder((2, 1, 3)) | {name: max(least[name], _beyond(constants[-1]))}
    yield from map(from_ladder, _WITHOUT_REAL_RUNS if only_source else ())


def _beyond(constant: int) -> int:
    """Well above `constant`, but with an eye on masks, which grow with the square of a length."""
    return constant + min(constant, 256) + 5


def _evaluated(dims: Sequence[Sequence[Dim]], sizes: Mapping[str, int]) -> Layout | None:
    try:
        layout = tuple(
            tuple(dim if isinstance(dim, int) else dim.evaluate(sizes) for dim in shape)
            for shape in dims
        )
    except ZeroDivisionError:
        return None
    return (
        layout
        if all(
            size > 0 or size in shape
            for shape, given in zip(dims, layout, strict=True)
            for size in given
        )
        else None
    )


def _guessed_layouts(region: Region, shapes: Shapes) -> list[Layout]:
    """For inputs of unknown rank, as after an unknown operator. Those that cannot run drop out."""
    members = set(nested(region.old_nodes))
    choices = [_guesses(value, shapes, members) for value in region.inputs]
    count = max(map(len, choices))
    return list(dict.fromkeys(tuple(c[at % len(c)] for c in choices) for at in range(count)))


def _guesses(value: ir.Value, shapes: Shapes, members: set[ir.Node]) -> list[Shape]:
    known = shapes.shape(value)
    declared = None if value.shape is None else list(value.shape)
    if (dims := declared if known is None else known) is not None:
        return [tuple(d if isinstance(d, int) and d >= 0 else n for d in dims) for n in (8, 1)]
    found = [shape for node in value.consumers() if node in members for shape in _fitting(node)]
    return [*found, (), (5,), (3, 4), (2, 3, 4), (2, 3, 4, 5)]


def _fitting(node: ir.Node) -> Iterator[Shape]:
    """Shapes that suit the constant operands of `node`."""
    for operand in filter(None, node.inputs):
        if (tensor := constant_tensor(operand)) is None or not (
            shape := tuple(tensor.shape.numpy())
        ):
            continue
        if node.op_type in ("Conv", "ConvTranspose") and len(shape) > 2:
            groups = node.attributes.get_int("group", 1)
            channels = shape[1] * groups if node.op_type == "Conv" else shape[0]
            yield (2, channels, *(3 * size + 6 for size in shape[2:]))
        elif node.op_type in ("Gemm", "MatMul"):
            yield from ((3, size) for size in shape[-2:])
        else:
            yield from (shape, (2, *shape), (2, *shape, 3, 4))
