"""Facts that cross into and out of the bodies of If, Loop, Scan and local functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from graphopt.graph.shapes.facts import UNKNOWN, Facts, shared
from graphopt.graph.shapes.operators import Call, Underivable
from graphopt.graph.shapes.size import Dim, Size

if TYPE_CHECKING:
    from graphopt.graph.shapes.scope import Scope


def control_flow_outputs(scope: Scope, call: Call) -> list[Facts]:
    if call.node.domain != "":
        raise Underivable
    if call.node.op_type == "If":
        return _if_outputs(scope, call)
    body = call.attribute("body")
    inputs = body_inputs(scope, call)
    inner = scope.assuming(body, inputs)
    results = [inner.facts(value) for value in body.outputs]
    if call.node.op_type == "Loop":
        states = [_forget_iteration(facts, call) for facts in inputs[2:]]
        steps = call.fresh()
        collected = list(zip(results, body.outputs, strict=True))[1 + len(states) :]
        return states + [_stacked(_as_declared(*pair, call), steps, 0) for pair in collected]
    count = len(call.inputs) - call.attribute("num_scan_inputs")
    states = [_forget_iteration(facts, call) for facts in inputs[:count]]
    axes = call.attribute("scan_output_axes") or [0] * (len(results) - count)
    steps = call.shape(count)[(call.attribute("scan_input_axes") or [0])[0]]
    stacked = zip(results[count:], axes, strict=True)
    return states + [_stacked(_forget_iteration(each, call), steps, axis) for each, axis in stacked]


def _if_outputs(scope: Scope, call: Call) -> list[Facts]:
    branches = [call.attribute("else_branch"), call.attribute("then_branch")]
    condition = call.input(0).elements
    if condition is not None and condition.size == 1 and condition.item() in (0, 1):
        branches = [branches[condition.item()]]
    alternatives = zip(*(branch.outputs for branch in branches), strict=True)
    return [shared([scope.facts(value) for value in each], call.fresh) for each in alternatives]


def _as_declared(facts: Facts, value: ir.Value, call: Call) -> Facts:
    """What also holds if a Loop never runs, when its results take the body's declared shapes."""
    if facts.shape is None or value.shape is None or value.shape.rank() != len(facts.shape):
        return Facts(facts.dtype)
    pairs = zip(facts.shape, value.shape, strict=True)
    dims = (dim if isinstance(dim, int) and dim == declared else None for dim, declared in pairs)
    return Facts(facts.dtype, call.result(dims).shape)


def _stacked(facts: Facts, steps: Dim, axis: int) -> Facts:
    if facts.shape is None:
        return Facts(facts.dtype)
    axis %= len(facts.shape) + 1
    return Facts(facts.dtype, (*facts.shape[:axis], steps, *facts.shape[axis:]))


def _forget_iteration(facts: Facts, call: Call) -> Facts:
    """`facts` without the sizes that belong to a single iteration."""
    if facts.shape is None:
        return facts
    shapes = [each.shape or () for each in call.inputs if each is not None]
    outer = {name for shape in shapes for dim in shape for name in _symbols(dim)}
    return Facts(
        facts.dtype, tuple(d if _symbols(d) <= outer else call.fresh() for d in facts.shape)
    )


def _symbols(dim: Dim) -> frozenset[str]:
    return dim.symbols if isinstance(dim, Size) else frozenset()


def body_inputs(scope: Scope, call: Call) -> list[Facts]:
    """What is true of the inputs of a Loop's or Scan's body in every iteration."""
    body = call.attribute("body")
    given = [call.input(index) for index in range(len(call.inputs))]
    if call.node.op_type == "Loop":
        # ONNX Runtime shapes these two as the body declares them.
        counters = [
            Facts(dtype, () if value.shape is not None and value.shape.rank() == 0 else None)
            for dtype, value in zip(
                (ir.DataType.INT64, ir.DataType.BOOL), body.inputs, strict=False
            )
        ]
        return _invariant(scope, call, counters, given[2:], [])
    if call.node.op_type != "Scan" or call.opset < 9:
        raise Underivable
    count = len(given) - call.attribute("num_scan_inputs")
    axes = call.attribute("scan_input_axes") or [0] * (len(given) - count)
    slices = [_without_axis(*pair) for pair in zip(given[count:], axes, strict=True)]
    return _invariant(scope, call, [], given[:count], slices)


def _without_axis(facts: Facts, axis: int) -> Facts:
    if not facts.shape:
        return Facts(facts.dtype)
    axis %= len(facts.shape)
    return Facts(facts.dtype, facts.shape[:axis] + facts.shape[axis + 1 :])


def _invariant(
    scope: Scope, call: Call, before: list[Facts], initial: list[Facts], after: list[Facts]
) -> list[Facts]:
    """Assume that the states keep their first shapes, and give up each length that does not."""
    body = call.attribute("body")
    first_state = 1 if before else 0
    states = [Facts(facts.dtype, facts.shape, container=facts.container) for facts in initial]
    varying: set[Dim] = set()

    def vary() -> Size:
        varying.add(size := call.fresh())
        return size

    while True:
        inner = scope.assuming(body, before + states + after)
        results = [inner.facts(value) for value in body.outputs[first_state:]]
        weaker = [_weakened(*pair, varying, vary) for pair in zip(states, results, strict=False)]
        if [facts.shape for facts in weaker] == [facts.shape for facts in states]:
            return before + states + after
        states = weaker


def _weakened(state: Facts, result: Facts, varying: set[Dim], vary: Callable[[], Size]) -> Facts:
    if state.shape is None or result.shape is None or len(state.shape) != len(result.shape):
        return Facts(state.dtype, container=state.container)
    pairs = zip(state.shape, result.shape, strict=True)
    return Facts(state.dtype, tuple(a if a == b or a in varying else vary() for a, b in pairs))


def function_outputs(scope: Scope, function: ir.Function, call: Call) -> list[Facts]:
    enclosing: Scope | None = scope
    while enclosing is not None:
        if enclosing.body is function.graph:
            raise Underivable
        enclosing = enclosing.parent
    defaults = {name: each for name, each in function.attributes.items() if each.value is not None}
    inputs = [call.input(index) for index in range(len(function.inputs))]
    inner = scope.assuming(function.graph, inputs, defaults | dict(call.attributes))
    return [inner.facts(value) for value in function.outputs]


def function_inputs(scope: Scope, body: ir.Graph, sites: Sequence[ir.Node]) -> list[Facts]:
    """What all calls of a function agree on."""
    inputs = []
    for index in range(len(body.inputs)):
        values = [site.inputs[index] if index < len(site.inputs) else None for site in sites]
        alternatives = [UNKNOWN if value is None else scope.facts(value) for value in values]
        inputs.append(shared(alternatives, scope.symbols.fresh))
    return inputs
