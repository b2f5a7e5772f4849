"""A plugin with one right edit and one wrong one."""

from typing import Any

from graphopt.plugins.surgeon_pass import surgeon_pass


def shortcuts(graph: Any) -> None:
    for node in graph.nodes:
        if node.op == "Pow" and node.inputs[1].values == 2:
            node.op, node.inputs[1] = "Mul", node.inputs[0]
        elif node.op == "Erf":
            node.op = "Tanh"


HALF_RIGHT = surgeon_pass("half-right", shortcuts)
