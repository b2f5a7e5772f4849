"""Operators, nodes and values, as tables and messages name them."""

from collections.abc import Sequence

from graphopt import Node, Value

_NAMED = 5


def operator_of(node: Node) -> str:
    """As a target's tables name it."""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def listed(items: Sequence[Node | Value]) -> str:
    names = [item.name or getattr(item, "op_type", "?") for item in items[:_NAMED]]
    return ", ".join(names) + (f" and {len(items) - _NAMED} more" if len(items) > _NAMED else "")
