"""Finds the axes on which a Reshape, Flatten, Squeeze or Unsqueeze has to leave the items."""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphopt.graph.axes.settings import operand
from graphopt.graph.decline import Decline
from graphopt.graph.shapes import Dim, exact_quotient
from graphopt.interface.dynamic.items import Items, Tracker


def patch_view(rw: Tracker, node: ir.Node) -> dict[int, Items] | None:
    """The items of the result, or None if the view spreads them over several axes."""
    x, y = operand(node), node.outputs[0]
    given, before, after = rw.items[x], rw.old(x), rw.old_shapes[y]
    if after is None:
        raise Decline("a shape is not known")
    if not rw.is_widened(x) and (crossing := rw.crossing(node)) and not crossing.is_sized:
        axes, result = crossing.inputs[0], crossing.outputs[0]
        if all(axes[at] in result and before[at] == items.number for at, items in given.items()):
            return {result.index(axes[at]): items for at, items in given.items()}
    as_it_is = rw.shapes.shape(rw.copy(node).outputs[0]) or ()
    varying = [at for at, length in enumerate(as_it_is) if rw.varies(length)]
    is_computed = node.op_type == "Reshape" and rw.is_computed(node.inputs[1])
    if not is_computed and _needs_an_axis(node, given, before, after):
        after, varying = (1, *after), []
    sources: dict[int, int] = {}
    placed: dict[int, Items] = {}
    for at, items in given.items():
        outer = math.prod(before[:at]) * items.outer
        if not (places := _places(after, outer, items.number)):
            return None
        own = [place for place in places if place in varying] if is_computed else []
        place = _likeliest(own or places, after, at, is_last=at == len(before) - 1)
        sources[place] = at
        placed[place] = Items(
            items.number, exact_quotient(outer, math.prod(after[:place])) or 1, node
        )
    if sorted(placed) != varying and not (is_computed and len(varying) >= len(placed)):
        target = rw.vector(_target(rw, node, after, sources))
        rw.become(node, rw.node("Reshape", x, target))
    elif sorted(placed) != varying:
        return {}
    return placed


def _needs_an_axis(
    node: ir.Node, given: Mapping[int, Items], before: Sequence[Dim], after: Sequence[Dim]
) -> bool:
    """Whether the view drops the leading axis of a lone item, and its readers can take one."""
    is_lone = all(math.prod(before[: at + 1]) == 1 for at in given)
    y = node.outputs[0]
    is_dropped = 1 not in after[:1] and (node.op_type == "Squeeze" or len(after) < 2)
    return is_lone and is_dropped and all(user.op_type != "Gemm" for user in y.consumers())


def _places(shape: Sequence[Dim], outer: Dim, count: Dim) -> list[int]:
    """The axes that can hold `count` items with `outer` runs of them. A lone item fits between."""
    return [
        at
        for at in range(len(shape))
        if exact_quotient(outer, math.prod(shape[:at])) is not None
        and exact_quotient(math.prod(shape[: at + 1]), outer * count) is not None
    ]


def _likeliest(places: Sequence[int], shape: Sequence[Dim], source: int, *, is_last: bool) -> int:
    """An axis of its own. Or else the item leads the later axis, unless that holds the features."""
    if units := [at for at in places if shape[at] == 1]:
        return source if source in units else units[0]
    return places[0] if places[-1] == len(shape) - 1 and not is_last else places[-1]


def _target(
    rw: Tracker, node: ir.Node, after: Sequence[Dim], sources: Mapping[int, int]
) -> list[int | ir.Value]:
    """`after` for any number of items. `sources` has the input's axis for each axis of items."""
    x = operand(node)
    before = rw.old(x)
    entries: list[int | ir.Value] = []
    for at, length in enumerate(after):
        source = sources.get(at)
        is_same = before[at : at + 1] == (length,) and (at in rw.items[x]) == (source is not None)
        if source is None and isinstance(length, int):
            entries.append(length)
        elif is_same and source in (at, None):
            entries.append(0)
        elif source is None and (holder := rw.holders.get((length, False))):
            entries.append(rw.length(*holder))
        elif source is not None and len(sources) > 1 and isinstance(length * before[source], int):
            entries.append(rw.op.Div(rw.op.Mul(rw.length(x, source), [length]), [before[source]]))
        elif source is None and node.op_type == "Reshape" and len(set(sources.items()) - {(0, 0)}):
            entries.append(rw.op.Gather(node.inputs[1], [at]))
        else:
            entries.append(-1)
    return entries
