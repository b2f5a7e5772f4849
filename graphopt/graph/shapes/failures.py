"""Branches after which the model can only fail, because ranks or lengths cannot fit."""

import itertools
import math
from collections.abc import Callable

import onnx_ir as ir

from graphopt.graph.change import is_used
from graphopt.graph.dataflow import upstream
from graphopt.graph.shapes.facts import says_the_same
from graphopt.graph.shapes.operators import Call, Underivable
from graphopt.graph.shapes.scope import Scope
from graphopt.graph.shapes.size import Dim

# The failure follows the If closely where there is one. The bound keeps many Ifs linear.
_MAX_LOOKAHEAD = 200


def path_to_failure(scope: Scope, node: ir.Node, branch: ir.Graph) -> list[ir.Node] | None:
    graph = node.graph
    assert graph is not None
    needed, _ = upstream(branch.outputs, lambda value: value.graph is branch)
    if any(_fails(scope, inner) for inner in needed):
        return []
    assumed = dict(zip(node.outputs, map(scope.facts, branch.outputs), strict=True))
    changed = [old for old, facts in assumed.items() if not says_the_same(facts, scope.facts(old))]
    affected = _dependents(scope, changed, graph)
    trial = Scope(scope.model, scope.symbols, scope, graph, affected=affected, known=assumed)
    for later in affected:
        if any(map(is_used, later.outputs)) and _fails(trial, later):
            return upstream(later.outputs, lambda value: value.producer() in affected)[0]
    return None


def _dependents(scope: Scope, values: list[ir.Value], graph: ir.Graph) -> dict[ir.Node, None]:
    """The nearest nodes of `graph` that depend on `values`, through a body or directly."""
    found: dict[ir.Node, None] = {}
    for value in values:  # grows as it is read
        for use in value.uses():
            node: ir.Node | None = use.node
            while node is not None and node.graph is not None and node.graph is not graph:
                node = scope.owners.get(node.graph)
            if (
                node is not None
                and node.graph is graph
                and node not in found
                and len(found) < _MAX_LOOKAHEAD
            ):
                found[node] = None
                values += node.outputs
    return found


def _fails(scope: Scope, node: ir.Node) -> bool:
    test = None if node.domain else _TESTS.get(node.op_type)
    try:
        return test is not None and test(scope.call(node))
    except Underivable:
        return False


def _rank(call: Call, index: int) -> int:
    return len(call.shape(index))


def _differ(a: Dim, b: Dim) -> bool:
    return isinstance(a - b, int) and a != b


def _cannot_broadcast(call: Call) -> bool:
    shapes = [reversed(call.shape(index)) for index in range(len(call.inputs))]
    columns = itertools.zip_longest(*shapes, fillvalue=1)
    lengths = ({dim for dim in column if isinstance(dim, int)} - {1} for column in columns)
    return call.opset >= 7 and any(len(each) > 1 for each in lengths)


def _cannot_multiply(call: Call) -> bool:
    left, right = call.shape(0), call.shape(1)
    return not left or not right or _differ(left[-1], right[-2:][0])


def _cannot_squeeze(call: Call) -> bool:
    shape = call.shape(0)
    axes = call.ints(1, "axes") or ()
    return any(not -len(shape) <= axis < len(shape) or _differ(shape[axis], 1) for axis in axes)


def _cannot_gather(call: Call) -> bool:
    shape, axis = call.shape(0), call.attribute("axis", 0)
    if not -len(shape) <= axis < len(shape):
        return True
    length = shape[axis]
    return isinstance(length, int) and any(not -length <= at < length for at in call.ints(1) or ())


def _cannot_reshape(call: Call) -> bool:
    target = call.ints(1, "shape") or ()
    return min(target, default=1) > 0 and _differ(math.prod(call.shape(0)), math.prod(target))


def _cannot_transpose(call: Call) -> bool:
    return "perm" in call.attributes and len(call.attribute("perm")) != _rank(call, 0)


_TESTS: dict[str, Callable[[Call], bool]] = {
    **dict.fromkeys(["Add", "Div", "Mul", "Sub", "Where"], _cannot_broadcast),
    **dict.fromkeys(["Conv", "ConvTranspose"], lambda call: _rank(call, 0) != _rank(call, 1)),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], lambda call: _rank(call, 0) != 3),
    "Concat": lambda call: len({_rank(call, index) for index in range(len(call.inputs))}) > 1,
    "Gather": _cannot_gather,
    "Gemm": lambda call: max(_rank(call, 0), _rank(call, 1)) > 2,
    "MatMul": _cannot_multiply,
    "Reshape": _cannot_reshape,
    "Squeeze": _cannot_squeeze,
    "Transpose": _cannot_transpose,
}
