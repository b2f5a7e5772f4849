"""Dead nodes and weights, nodes that do nothing, and things that exist twice."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphopt import (
    Decline,
    Node,
    Pass,
    Phase,
    Replacement,
    Rewrite,
    Rewriter,
    Value,
    graph_rule,
    op,
    rule,
)
from graphopt.toolkit import COMMUTATIVE

_NEUTRAL = {"Add": 0, "Sub": 0, "Or": 0, "Xor": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}
_LARGEST_NEUTRAL = 1 << 16
_UNCOMPARED = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS, ir.AttributeType.TENSORS)


@graph_rule
def dead_code(rw: Rewriter) -> Iterator[Replacement]:
    def is_dead(value: Value) -> bool:
        return not (value.is_graph_output() or value.is_graph_input() or value.uses())

    nodes = [node for node in rw.graph if all(map(is_dead, node.outputs)) and not rw.is_kept(node)]
    weights = list(filter(is_dead, rw.graph.initializers.values()))
    yield Rewrite(remove=[*nodes, *weights])


@graph_rule
def duplicate_weights(rw: Rewriter) -> Iterator[Replacement]:
    lookalikes: dict[Hashable, list[Value]] = defaultdict(list)
    replace = {}
    for value in rw.graph.initializers.values():
        if rw.tensor(value) is None or value.is_graph_output():
            continue
        earlier = lookalikes[rw.fingerprint(value)]
        if twin := next((other for other in earlier if _same_bits(rw, value, other)), None):
            replace[value] = twin
        else:
            earlier.append(value)
    yield replace


def _same_bits(rw: Rewriter, a: Value, b: Value) -> bool:
    first, second = rw.tensor(a), rw.tensor(b)
    assert first is not None and second is not None
    if first.dtype.is_string():
        return bool(np.array_equal(first.numpy(), second.numpy()))
    return first.tobytes() == second.tobytes()


@graph_rule
def common_subexpression(rw: Rewriter) -> Iterator[Replacement]:
    """Exporters repeat shape arithmetic thousands of times, so try one check for all of it."""
    twins = _twins(rw)
    together = _merging(twins)
    together.tentative = True
    yield together
    for node, first in () if together.committed else twins.items():
        if node.graph is not None and first.graph is not None:
            yield _merging({node: first})


def _twins(rw: Rewriter) -> dict[Node, Node]:
    """Each node that repeats an earlier one, with that one."""
    first_with: dict[Hashable, Node] = {}
    same_as: dict[Value | None, Value] = {}
    twins = {}
    for node in rw.graph:
        key = _computation(rw, node, [same_as.get(value, value) for value in node.inputs])
        first = node if key is None else first_with.setdefault(key, node)
        if first is not node and not _only_names_an_output(node) and not rw.is_kept(node):
            twins[node] = first
            same_as.update(zip(node.outputs, first.outputs, strict=True))
    return twins


def _merging(twins: Mapping[Node, Node]) -> Rewrite:
    replace = {
        old: new
        for node, first in twins.items()
        for old, new in zip(node.outputs, first.outputs, strict=True)
        if old.is_graph_output() or any(use.node not in twins for use in old.uses())
    }
    return Rewrite(replace, shared=[*twins, *twins.values()])


def _only_names_an_output(node: Node) -> bool:
    return node.op_type in ("Constant", "Identity") and node.outputs[0].is_graph_output()


def _computation(rw: Rewriter, node: Node, inputs: Sequence[Value | None]) -> Hashable | None:
    """Equal for nodes that always compute the same; None where that cannot be told."""
    settings = []
    for name, attribute in node.attributes.items():
        if attribute.is_ref() or attribute.type in _UNCOMPARED:
            return None
        setting = attribute.value
        if attribute.type is ir.AttributeType.TENSOR:
            if setting.dtype.is_string():
                return None
            setting = setting.dtype, setting.shape.numpy(), setting.tobytes()
        settings.append((name, repr(setting)))
    if not rw.is_deterministic(node) or node.op_type in rw.target.unshared:
        return None
    commutes = node.op_type in COMMUTATIVE and len(inputs) == 2
    operands = frozenset(inputs) if commutes else tuple(inputs)
    return node.op_type, operands, frozenset(settings), tuple(not v.name for v in node.outputs)


@rule(op("Identity", "Concat", "Sum", "Mean", "Max", "Min")("x"))
def single_operand(rw: Rewriter, x: Value) -> Replacement:
    return x


@rule(op.Split("x", ..., name="split"))
def single_part(rw: Rewriter, x: Value, split: Node) -> Replacement:
    return x if len(split.outputs) == 1 else Decline("it has several parts")


@rule(op.Dropout("x", ..., name="dropout"))
def inference_dropout(rw: Rewriter, x: Value, dropout: Node) -> Replacement:
    if rw.attribute(dropout, "training_mode") or not rw.attribute(dropout, "is_test", 1):
        return Decline("it is in training mode")
    return x


@rule(op(*_NEUTRAL)("x", "neutral", name="node"))
def neutral_operand(rw: Rewriter, x: Value, neutral: Value, node: Node) -> Replacement:
    tensor = rw.tensor(neutral)
    if tensor is None or tensor.size > _LARGEST_NEUTRAL or "broadcast" in node.attributes:
        return None
    if not (tensor.numpy() == _NEUTRAL[node.op_type]).all():
        return None
    return x if _fits_within(rw, tensor.shape.numpy(), x) else Decline("the constant broadcasts")


def _fits_within(rw: Rewriter, sizes: Sequence[int], x: Value) -> bool:
    if not sizes:
        return True
    shape = rw.shape(x)
    pairs = zip(reversed(sizes), reversed(shape), strict=False)
    return len(sizes) <= len(shape) and all(size in (1, dim) for size, dim in pairs)


@rule(op.Neg(op.Neg("x")) | op.Not(op.Not("x")))
def double_negation(rw: Rewriter, x: Value) -> Replacement:
    return x


@rule(op("Abs", "Ceil", "Floor", "Relu", "Round", "Sign")("inner", name="outer"))
def applied_twice(rw: Rewriter, inner: Value, outer: Node) -> Replacement:
    return inner if rw.producer(inner, outer.op_type) else None


CLEAN_UP = Pass(
    "clean-up",
    [
        dead_code,
        duplicate_weights,
        single_operand,
        single_part,
        inference_dropout,
        neutral_operand,
        double_negation,
        applied_twice,
        common_subexpression,
    ],
    description="Remove dead code, no-ops, common subexpressions and duplicate weights",
    phase=Phase.CANONICALIZE,
)
