"""Which bodies of If, Loop and Scan a sample runs. A budget says nothing about the others."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from graphopt.check.execute.context import Context
from graphopt.check.inputs.captures import Captures
from graphopt.files.walk import bodies
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import Structure, nested
from graphopt.graph.editor import Editor
from graphopt.graph.operators import MOVES
from graphopt.ort.arrays import Feeds, fetch


def computing_bodies(model: ir.Model) -> list[ir.Graph]:
    """Exporters also write many that only choose a shape, where there is no accuracy to lose."""

    def is_plumbing(node: ir.Node) -> bool:
        tensors = (constant_tensor(value) for value in node.inputs if value)
        has_weights = any(each is not None and each.dtype.is_floating_point() for each in tensors)
        return (
            node.op_type in (*MOVES, "Constant", "Shape", "Size", "Equal", "If") and not has_weights
        )

    return [
        body
        for owner in model.graph.all_nodes()
        for body in bodies(owner)
        if not (is_chosen_by_shape(owner) and all(map(is_plumbing, nested(body))))
    ]


def is_chosen_by_shape(owner: ir.Node) -> bool:
    condition = owner.inputs[0] if owner.op_type == "If" else None
    return condition is not None and condition in Structure()


def bodies_run(
    editor: Editor, context: Context, feeds: Feeds, among: Collection[ir.Graph]
) -> frozenset[ir.Graph]:
    """The bodies that run on `feeds`."""
    if not among:
        return frozenset()
    captures, order = Captures(editor, context, [feeds]), editor.order

    def has_rounds(owner: ir.Node) -> bool:
        if owner.op_type == "Loop":
            limits = captures.values([value for value in owner.inputs[:2] if value], 0)
            return all(np.all(fetch(limit) > 0) for limit in limits or ())
        scanned = owner.inputs[-1] if owner.op_type == "Scan" else None
        return scanned is None or all(0 not in x.shape for x in captures.values([scanned], 0) or ())

    return frozenset(
        body
        for body in among
        if captures.reaches(body, 0)
        and all(has_rounds(order.owner[each]) for each in order.scopes(body) if each in order.owner)
    )


def idle_bodies(editor: Editor, context: Context, samples: Sequence[Feeds]) -> list[ir.Graph]:
    """The bodies that compute something, and run on none of the `samples`."""
    idle = computing_bodies(editor.model)
    for feeds in samples if idle else ():
        run = bodies_run(editor, context, feeds, idle)
        idle = [body for body in idle if body not in run]
    return idle
