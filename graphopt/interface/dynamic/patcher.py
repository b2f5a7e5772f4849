"""Makes a fixed size of some inputs dynamic, and patches the nodes that had it baked in.

The nodes are visited in order, so that each is patched before anything is derived from it. Slices
along the size are called items.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from graphopt.base.errors import CheckError
from graphopt.files import walk
from graphopt.files.load import load
from graphopt.graph.axes import Axis, Crossing, Way
from graphopt.graph.axes.settings import operand
from graphopt.graph.dataflow import reads, reads_shape_only, upstream
from graphopt.graph.decline import Decline
from graphopt.graph.operators import VIEWS
from graphopt.graph.shapes import Shapes
from graphopt.interface.dynamic import patches, ties
from graphopt.interface.dynamic.items import Items, Tracker, label
from graphopt.interface.dynamic.views import patch_view
from graphopt.interface.wrapping import fresh_names

_BATCH_NAMES = ("b", "bs", "n")


def make_dynamic(model: ir.Model, axes: Mapping[str, int], name: str) -> tuple[ir.Model, bool]:
    """A copy in which each input in `axes` has any number of items, `name`, along its axis.

    Also whether that size is a batch, whose items no node mixes. Otherwise it is a length.
    """
    copy = load(model)
    if copy.functions:
        InlinePass()(copy)
    patcher = _Patcher(copy, axes, name)
    patcher.patch(copy.graph)
    for value in copy.graph.outputs:
        patcher.declare(value)
    Shapes(copy).annotate()
    return load(copy), not patcher.mixers


class _Patcher:
    def __init__(self, model: ir.Model, axes: Mapping[str, int], name: str) -> None:
        self.mixers: list[ir.Node] = []
        self._name, self._names = name, fresh_names(model, name)
        self._is_called_a_batch = "batch" in name.lower() or name.lower() in _BATCH_NAMES
        self._rw = rw = Tracker(model, name)
        ports = {*model.graph.inputs, *model.graph.outputs}
        for value in walk.all_values(model):
            if value.shape and value.const_value is None and value not in ports:
                value.shape = ir.Shape([None] * len(value.shape))
        for value in model.graph.inputs:
            if (axis := axes.get(value.name or "")) is not None:
                self._count = (rw.old_shapes[value] or ())[axis]
                rw.items[value] = {axis: Items(self._count)}
                dims = enumerate(value.shape or ())
                value.shape = ir.Shape([name if at == axis else dim for at, dim in dims])

    def patch(self, graph: ir.Graph, skipped: int = 0) -> None:
        """skipped: how many inputs of a body have no counterpart among its outputs."""
        rw, outputs = self._rw, list(graph.outputs)
        holders = dict(rw.holders)
        # The shapes of the inputs must not follow from nodes that are still to be patched.
        graph.outputs[:] = graph.inputs[skipped:]
        for value in graph.inputs:
            rw.note(value, rw.items[value])
        graph.outputs[:] = outputs
        for node in list(graph):
            carried: Mapping[ir.Value, Mapping[int, Items]] = {}
            is_expanded = node.op_type == "Expand" and rw.is_computed(node.inputs[1])
            is_reached = is_expanded or any(rw.items[value] for value in reads(node))
            if is_reached and not reads_shape_only(node):
                with suppress(Decline):  # Too little is known. The checks of the model decide.
                    carried = self._patch_node(node)
                self._insert_drafts(node, graph)
            rw.shapes.forget(node.outputs)
            for value in node.outputs:
                rw.note(value, carried.get(value, {}))
                if len(rw.items[value]) > 1:
                    self._mix(node)
        rw.holders = holders

    def declare(self, output: ir.Value) -> None:
        """An output of a batch has an axis of items, and nothing else on that axis."""
        rw, found = self._rw, self._rw.items[output]
        if not found or (old := rw.old_shapes[output] or output.shape) is None:
            return
        node = next(iter(found.values())).view or output.producer()
        if node and rw.is_widened(output):
            raise CheckError(
                f"{label(node)} drops the axis '{self._name}', so the output '{output.name}' has "
                "none for it; cut the model before that node with --outputs"
            )
        if node and [old[axis] if axis < len(old) else 0 for axis in found] != [self._count]:
            self._mix(node, "merges other axes with the items along")
        dims = output.shape if len(output.shape or ()) == len(old) else [None] * len(old)
        name = None if self.mixers else self._name
        if isinstance(output.type, ir.TensorType):
            output.shape = ir.Shape([name if at in found else d for at, d in enumerate(dims or ())])

    def _patch_node(self, node: ir.Node) -> Mapping[ir.Value, Mapping[int, Items]]:
        """Returns the axes of items in the results, as far as the node's own axes tell."""
        rw = self._rw
        if not node.domain and node.op_type in VIEWS:
            if (placed := patch_view(rw, node)) is None:
                self._mix(node)
                ties.require_open_target(rw, node)
            return {node.outputs[0]: placed or {}}
        crossing = rw.crossing(node)
        if node.op_type == "ScatterND" and not node.domain and patches.index_grid(rw, node):
            return {node.outputs[0]: rw.items[operand(node)]}
        if node.op_type == "Expand" and not node.domain:
            patches.expanded(rw, node)
        found: dict[Axis, tuple[ir.Value, int]] = {}
        for value, axes in crossing.operands(node) if crossing else ():
            for at in rw.items[value]:
                found.setdefault(axes[at], (value, at))
        mixed_before = len(self.mixers)
        for axis, (holder, at) in found.items():
            assert crossing is not None
            if axis.way is not Way.PLACEWISE and not walk.bodies(node):
                self._mix(node)
                ties.require_any_length(rw, node, holder, at)
            if not self._is_called_a_batch and ties.is_a_limit(rw, node, holder, at):
                self._mix(node)
            else:
                patches.settings(rw, node, crossing, axis, holder, at)
            if axis.way is not Way.WINDOW:
                patches.operands(rw, node, crossing, axis, holder, at)
        for body in walk.bodies(node):
            self.patch(body, skipped=int(node.op_type == "Loop"))
        if crossing and walk.bodies(node):
            self._check_steps(node, crossing, found, len(self.mixers) > mixed_before)
        carried: dict[ir.Value, dict[int, Items]] = defaultdict(dict)
        for value, axes in crossing.results(node) if crossing else ():
            for place in (place for place, axis in enumerate(axes) if axis in found):
                holder, at = found[axes[place]]
                is_same = (
                    axes[place].way is Way.PLACEWISE or rw.old(value)[place] == rw.old(holder)[at]
                )
                carried[value][place] = (
                    rw.items[holder][at] if is_same else Items(rw.old(value)[place])
                )
        return carried

    def _check_steps(
        self,
        node: ir.Node,
        crossing: Crossing,
        found: Mapping[Axis, tuple[ir.Value, int]],
        does_body_mix: bool,
    ) -> None:
        if does_body_mix and node.op_type == "Loop":
            ties.require_open_trip_count(self._rw, node, found.values())
        scanned = crossing.inputs.get(len(node.inputs) - 1, ()) if node.op_type == "Scan" else ()
        steps = scanned and scanned[self._rw.attribute(node, "scan_input_axes", [0])[-1]]
        if isinstance(steps, Axis) and steps in found and steps.way is Way.ACROSS:
            self._mix(node)

    def _insert_drafts(self, node: ir.Node, graph: ir.Graph) -> None:
        drafts, leaves = upstream(filter(None, node.inputs), lambda value: value.graph is None)
        for value in (*leaves, *(value for draft in drafts for value in draft.outputs)):
            if value.graph is None:
                value.name = next(self._names)
                if value.const_value is not None:
                    self._rw.model.graph.register_initializer(value)
        graph.insert_before(node, drafts)

    def _mix(self, node: ir.Node, how: str = "mixes the items along") -> None:
        """That makes the size a length, unless the user has called it a batch."""
        self.mixers.append(node)
        if self._is_called_a_batch:
            raise CheckError(
                f"{label(node)} {how} '{self._name}', as no batch allows; cut the model before "
                "that node with --outputs, or choose another name if the size is a length"
            )
