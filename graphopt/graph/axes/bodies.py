"""The crossing of a Loop or a Scan, which follows from those of the nodes in its body."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from graphopt.graph.axes.crossing import Axes, Axis, Crossing, Way
from graphopt.graph.axes.settings import operand
from graphopt.graph.dataflow import reads, reads_shape_only
from graphopt.graph.decline import Decline
from graphopt.graph.reader import Reader

CrossingOf = Callable[[Reader, ir.Node], Crossing | None]


def through_body(rw: Reader, node: ir.Node, crossing_of: CrossingOf) -> Crossing:
    """A state has the same axes before and after each step. The steps are an axis of their own."""
    if node.op_type == "Scan" and rw.opset < 9:
        raise Decline("a Scan of opset 8 has a batch of its own")
    body = node.attributes["body"].as_graph()
    joined = _JoinedAxes(rw)
    for inner in body:
        if not reads_shape_only(inner):
            joined.add(inner, crossing_of(rw, inner))
    first, results = (2, body.outputs[1:]) if node.op_type == "Loop" else (0, body.outputs[:])
    end = len(node.inputs) - rw.attribute(node, "num_scan_inputs", 0)
    for state, result in zip(body.inputs[first:end], results, strict=False):
        joined.join(result, joined.axes(state))
    steps = Axis(Way.ACROSS if end else Way.PLACEWISE)

    def stacked(values: Sequence[ir.Value], setting: str) -> list[Axes]:
        places = rw.attribute(node, setting) or [0] * len(values)
        pairs = zip(map(joined.axes, values), places, strict=True)
        return [(*a[: at % (len(a) + 1)], steps, *a[at % (len(a) + 1) :]) for a, at in pairs]

    states = [joined.axes(value) for value in body.inputs[first:end]]
    inputs = [*states, *stacked(body.inputs[end:], "scan_input_axes")]
    outer = (v for inner in body for v in reads(inner) if v.graph is not body and not rw.tensor(v))
    return Crossing(
        {at: axes for at, axes in enumerate(inputs, first) if rw.rank(operand(node, at))},
        [*states, *stacked(results[len(states) :], "scan_output_axes")],
        captured={value: joined.axes(value) for value in outer},
    )


class _JoinedAxes:
    """The axes of values, where those that some node takes for the same are one."""

    def __init__(self, rw: Reader) -> None:
        self._rw = rw
        self._of: dict[ir.Value, Axes] = {}
        self._merged_into: dict[Axis, Axis] = {}

    def axes(self, value: ir.Value) -> Axes:
        if value not in self._of:
            self._of[value] = tuple(Axis(Way.PLACEWISE) for _ in self._rw.shape(value))
        return tuple(map(self._root, self._of[value]))

    def add(self, node: ir.Node, crossing: Crossing | None) -> None:
        known = [*crossing.operands(node), *crossing.results(node)] if crossing else []
        for value, axes in known:
            if self._rw.tensor(value) is None:
                self.join(value, axes)
        for value in {*reads(node), *node.outputs}.difference(value for value, _ in known):
            for axis in self.axes(value) if value.name else ():
                axis.way = Way.ACROSS

    def join(self, value: ir.Value, axes: Axes) -> None:
        if len(axes) != self._rw.rank(value):
            raise Decline("a state changes its rank")
        for own, other in zip(self.axes(value), axes, strict=True):
            if (own := self._root(own)) is not (other := self._root(other)):
                own.way, self._merged_into[other] = max(own.way, other.way), own

    def _root(self, axis: Axis) -> Axis:
        while axis in self._merged_into:
            axis = self._merged_into[axis]
        return axis
