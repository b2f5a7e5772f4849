"""Dead nodes and weights, nodes that do nothing, and things that exist twice."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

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
from graphopt.toolkit import ValueTable, is_used

from ..common.reshaping import broadcasts_to

_NEUTRAL = {"Add": 0, "Sub": 0, "Or": 0, "Xor": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}
_LARGEST_NEUTRAL = 1 << 16
_UNCOMPARED = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS, ir.AttributeType.TENSORS)


@graph_rule
def dead_code(rw: Rewriter) -> Iterator[Replacement]:
    def is_dead(value: Value) -> bool:
        return not (is_used(value) or value.is_graph_input())

    nodes = [node for node in rw.graph if all(map(is_dead, node.outputs)) and not rw.is_kept(node)]
    weights = list(filter(is_dead, rw.graph.initializers.values()))
    yield Rewrite(remove=[*nodes, *weights])


@graph_rule
def duplicate_weights(rw: Rewriter) -> Iterator[Replacement]:
    lookalikes: dict[Hashable, list[Value]] = defaultdict(list)
    for value in rw.graph.initializers.values():
        if rw.tensor(value) is not None and not value.is_graph_output():
            lookalikes[rw.fingerprint(value)].append(value)
    table, first_with = ValueTable(rw.model.opset_imports), dict[int, Value]()
    suspects = (value for group in lookalikes.values() if len(group) > 1 for value in group)
    firsts = {value: first_with.setdefault(table[value], value) for value in suspects}
    yield {value: first for value, first in firsts.items() if first is not value}


@graph_rule
def common_subexpression(rw: Rewriter) -> Iterator[Replacement]:
    """Exporters repeat shape arithmetic thousands of times, so try one check for all of it."""
    repeats = _repeats(rw)
    together = _merging(repeats)
    together.tentative = True
    yield together
    for node, first in () if together.committed else repeats.items():
        if node.graph is not None and first.graph is not None:
            yield _merging({node: first})


def _repeats(rw: Rewriter) -> dict[Node, Node]:
    """Each node that repeats an earlier one, with that one."""
    table, first_with, repeats = ValueTable(rw.model.opset_imports), dict[int, Node](), {}
    for node in rw.graph:
        if _may_be_merged(rw, node):
            first = first_with.setdefault(table.add(node), node)
            if first is not node and (_only_names_an_output(node) or rw.is_kept(node)):
                for value in node.outputs:
                    table[value] = value
            elif first is not node:
                repeats[node] = first
    return repeats


def _merging(repeats: Mapping[Node, Node]) -> Rewrite:
    replace = {
        old: new
        for node, first in repeats.items()
        for old, new in zip(node.outputs, first.outputs, strict=True)
        if old.is_graph_output() or any(use.node not in repeats for use in old.uses())
    }
    return Rewrite(replace, shared=[*repeats, *repeats.values()])


def _only_names_an_output(node: Node) -> bool:
    return node.op_type in ("Constant", "Identity") and node.outputs[0].is_graph_output()


def _may_be_merged(rw: Rewriter, node: Node) -> bool:
    is_plain = not any(a.is_ref() or a.type in _UNCOMPARED for a in node.attributes.values())
    return is_plain and rw.is_deterministic(node) and node.op_type not in rw.target.unshared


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
    sizes = tensor.shape.numpy()
    return (
        x if not sizes or broadcasts_to(sizes, rw.shape(x)) else Decline("the constant broadcasts")
    )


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
