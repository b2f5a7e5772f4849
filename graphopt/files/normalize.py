"""Brings a model into the one form that the rest of graphopt relies on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto

from graphopt.files import walk
from graphopt.files.tensors import LITERAL_TYPES

_FIRST_IR_WITH_CONSTANT_WEIGHTS = 4


def shorten_default_domain(model: onnx.ModelProto, bodies: list[walk.Body]) -> None:
    """Write "ai.onnx" as "" everywhere."""
    for owner in (model, *model.functions):
        for opset in owner.opset_import:
            if opset.domain == "ai.onnx":
                opset.domain = ""
    for body in bodies:
        for node in body.node:
            if node.domain == "ai.onnx":
                node.domain = ""


def separate_weights_from_inputs(model: onnx.ModelProto, bodies: list[walk.Body]) -> None:
    """IR 3 had to list every weight as an input, which from IR 4 on would make it overridable."""
    if model.ir_version >= _FIRST_IR_WITH_CONSTANT_WEIGHTS:
        return
    model.ir_version = _FIRST_IR_WITH_CONSTANT_WEIGHTS
    for body in bodies:
        if isinstance(body, onnx.GraphProto):
            weights = {tensor.name for tensor in body.initializer}
            remove_if(body.input, lambda info: info.name in weights)  # noqa: B023


def lift_constants(graph: onnx.GraphProto, *, outputs_too: bool = False) -> None:
    """Turn Constant nodes into initializers."""
    outputs = set() if outputs_too else {info.name for info in graph.output}

    def lift(node: onnx.NodeProto) -> bool:
        if node.op_type != "Constant" or node.domain or node.output[0] in outputs:
            return False
        tensor = _constant_value(node)
        if tensor is None:
            return False
        if node.output[0]:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = node.output[0]
        return True

    remove_if(graph.node, lift)


def _constant_value(node: onnx.NodeProto) -> TensorProto | None:
    if len(node.attribute) != 1 or node.attribute[0].ref_attr_name:
        return None
    attribute = node.attribute[0]
    if attribute.name == "value":
        tensor: TensorProto = attribute.t
        return tensor
    if attribute.name not in LITERAL_TYPES:
        return None
    value = onnx.helper.get_attribute_value(attribute)
    dims, values = ([len(value)], value) if isinstance(value, list) else ([], [value])
    dtype = ir.DataType.from_numpy(np.dtype(LITERAL_TYPES[attribute.name]))
    return onnx.helper.make_tensor("", dtype, dims, values)


def remove_if(repeated: Any, unwanted: Callable[[Any], bool]) -> None:
    """Filter a repeated field in one stable sort: deleting one by one would be quadratic."""
    flags = [unwanted(item) for item in repeated]
    if any(flags):
        remaining = iter(flags)
        repeated.sort(key=lambda _: next(remaining))
        del repeated[flags.count(False) :]


def names_its_ports(node: ir.Node) -> bool:
    """Whether `node` may find the inputs and outputs of its bodies by name, as a search does."""
    return bool(node.domain)


def make_names_unique(model: ir.Model) -> None:
    """Rename values that share a name across scopes, and nodes that share one in a graph.

    The first keeps its name, so the main graph's values do. So do ports that are found by name.
    """
    graphs = walk.graphs(model)
    owners = (node for graph in graphs for node in graph if names_its_ports(node))
    ports = {
        v for node in owners for body in walk.bodies(node) for v in (*body.inputs, *body.outputs)
    }
    _rename_repeats([v for graph in graphs for v in walk.values(graph) if v not in ports])
    for graph in graphs:
        _rename_repeats(list(graph))


def _rename_repeats(items: Sequence[ir.Value | ir.Node]) -> None:
    taken = {item.name for item in items}
    owners: dict[str, ir.Value | ir.Node] = {}
    suffixes: dict[str, int] = {}
    for item in items:
        name = item.name
        if not name or owners.setdefault(name, item) is item:
            continue
        suffix = suffixes.get(name, 0) + 1
        while (fresh := f"{name}_{suffix}") in taken:
            suffix += 1
        suffixes[name] = suffix
        item.name = fresh
        taken.add(fresh)
        owners[fresh] = item
