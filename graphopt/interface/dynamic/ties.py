"""Finds the constants that hold a model to a size, and names them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import onnx_ir as ir

from graphopt.base.errors import CheckError
from graphopt.graph.axes import Way, crossing_of
from graphopt.graph.axes.settings import operand, sliced_axes
from graphopt.graph.dataflow import upstream
from graphopt.graph.shapes import Dim, exact_quotient
from graphopt.graph.shapes.facts import static
from graphopt.interface.dynamic.items import Items, Tracker, label

_OPEN_END = 2**31 - 1


def tied(rw: Tracker, node: ir.Node, culprit: ir.Value | str) -> CheckError:
    """The refusal for an attribute, or for the input or the largest constant behind a value."""
    what, remedy = f"the attribute {culprit}", "export the model with that size dynamic"
    if isinstance(culprit, ir.Value):
        _, leaves = upstream([culprit], lambda value: not rw.items[value])
        constants = [value for value in leaves if rw.tensor(value)]
        largest = max(constants, key=partial(_bulk, rw), default=None)
        what = f"the constant '{largest.name}'" if largest else f"the value '{culprit.name}'"
        if culprit in rw.model.graph.inputs:
            what, remedy = f"the input '{culprit.name}'", "name its axis in --dynamic too"
    return CheckError(
        f"{what} of {label(node)} is tied to the original size of '{rw.name}'; {remedy}, or leave "
        "the size fixed"
    )


def _bulk(rw: Tracker, constant: ir.Value) -> tuple[Dim, Sequence[Dim]]:
    """Of single numbers, such as those of a Range, the highest is the length."""
    return math.prod(rw.shape(constant)), rw.shapes.contents(constant) or ()


def differing(rw: Tracker, value: ir.Value, place: int, items: Items) -> ir.Value | None:
    """A value behind `value` that is not known to be the same for all items along `place`."""
    waiting = [] if items.number == 1 else [(value, place)]
    for each, at in waiting:  # grows as it is read
        node = each.producer()
        if rw.shape(each)[at] == 1 or (node and node.op_type == "ConstantOfShape"):
            continue
        if (array := rw.constant(each)) is not None and (sizes := static(items[:2])):
            number, outer = sizes
            runs = array.reshape(math.prod(array.shape[:at]) * outer, number, -1)
            if (runs != runs[:, :1]).any():
                return each
            continue
        crossing = crossing_of(rw, node) if node else None
        if node is None or crossing is None or each is not node.outputs[0]:
            return each
        axis = crossing.outputs[0][at]
        is_one_repeated = node.op_type == "Tile" and rw.shape(operand(node))[at] == 1
        if axis.way is not Way.PLACEWISE and not is_one_repeated:
            return each
        sources = ((operand(node, p), own) for p, own in crossing.along(axis).items())
        waiting += [source for source in sources if source not in waiting]
    return None


def require_any_length(rw: Tracker, node: ir.Node, x: ir.Value, at: int) -> None:
    """Refuse the settings of a node that works along a length, if they were made to measure."""
    if not isinstance(length := rw.old(x)[at], int) or x is not node.inputs[0]:
        return
    for culprit, places in _places_in_settings(rw, node, at, length):
        for place in places:
            # One in the far half, counted from the front, was worked out from the length.
            if isinstance(place, int) and 1 < length <= 2 * place <= 2 * length:
                raise tied(rw, node, culprit)


def is_a_limit(rw: Tracker, node: ir.Node, x: ir.Value, at: int) -> bool:
    """Whether a Slice took a whole axis only because that was short, as `x[:, :512]` may."""
    if node.op_type != "Slice" or not isinstance(length := rw.old(x)[at], int):
        return False
    bounds = (bound for _, each in _places_in_settings(rw, node, at, length) for bound in each)
    return any(isinstance(bound, int) and length < abs(bound) < _OPEN_END for bound in bounds)


def _places_in_settings(
    rw: Tracker, node: ir.Node, at: int, length: int
) -> Iterator[tuple[ir.Value | str, Sequence[Dim]]]:
    """The inputs and attributes that state places along the axis `at`, or its `length`."""
    op_type, attributes = node.op_type, node.attributes
    yield from ((name, [length]) for name in ("output_shape", "split") if name in attributes)
    if op_type == "Slice" and at in (axes := sliced_axes(rw, node)):
        entry = axes.index(at)
        for position, name in enumerate(("starts", "ends"), 1):
            if name in attributes:
                yield name, [rw.attribute(node, name)[entry]]
            elif bounds := rw.shapes.contents(operand(node, position)):
                yield operand(node, position), [bounds[entry]]
    elif op_type in ("Gather", "GatherND", "ScatterND"):
        indices = rw.constant(given := operand(node, 1))
        if indices is not None and op_type != "Gather":
            indices = indices[..., at - rw.attribute(node, "batch_dims", 0)]
        yield (
            given,
            rw.shapes.contents(given) or () if indices is None else indices.ravel().tolist(),
        )
    elif op_type == "Split":
        yield from ((v, [length]) for v in node.inputs[1:] if v and not rw.is_computed(v))
    elif op_type in ("GRU", "LSTM", "RNN"):
        yield from ((v, rw.shapes.contents(v) or ()) for v in node.inputs[4:5] if v)
    elif op_type in ("AveragePool", "MaxPool") and at > 1:
        if rw.attribute(node, "kernel_shape")[at - 2] == length:
            yield "kernel_shape", [length]
    elif op_type == "TopK":
        yield from (
            (v, [length]) for v in node.inputs[1:] if v and rw.shapes.contents(v) == (length,)
        )
    elif op_type == "ReduceSum":
        for user in node.outputs[0].consumers():
            of_a_mean = {"Div": length, "Mul": 1 / length}.get(user.op_type, math.nan)
            for value in filter(None, user.inputs):
                number = rw.constant(value) if rw.shapes.shape(value) in ((), (1,)) else None
                if number is not None and math.isclose(number.item(), of_a_mean, rel_tol=1e-3):
                    yield value, [length]


def require_open_target(rw: Tracker, view: ir.Node) -> None:
    """Refuse a view that cuts a length into parts, unless its target leaves one of those open."""
    x, after = operand(view), rw.old(view.outputs[0])
    as_it_is = rw.shapes.shape(rw.copy(view).outputs[0]) or ()
    for at in (
        rw.items[x] if view.op_type == "Reshape" and not rw.is_computed(view.inputs[1]) else ()
    ):
        start, end = math.prod(rw.old(x)[:at]), math.prod(rw.old(x)[: at + 1])
        parts = [
            length
            for place, length in enumerate(as_it_is)
            if exact_quotient(start, math.prod(after[: place + 1])) is None
            and exact_quotient(math.prod(after[:place]), end) is None
        ]
        if not any(map(rw.varies, parts)):
            raise tied(rw, view, operand(view, 1))


def require_open_trip_count(
    rw: Tracker, loop: ir.Node, lengths: Iterable[tuple[ir.Value, int]]
) -> None:
    """Refuse a Loop that goes along a length in as many steps as that had in the original."""
    steps = rw.shapes.contents(loop.inputs[0]) if loop.inputs[0] else None
    if steps and any(rw.old(value)[at] == steps[0] for value, at in lengths):
        raise tied(rw, loop, operand(loop))
