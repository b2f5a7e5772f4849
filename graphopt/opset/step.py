"""The edits with which an adapter brings one node to another opset."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.files import walk
from graphopt.graph.shapes import Dim, Shapes

_FIRST_WITH_LITERAL_CONSTANTS = 12
_FIRST_WITH_CAST_LIKE = 15
_LITERALS = {
    ir.AttributeType.INT: "value_int",
    ir.AttributeType.INTS: "value_ints",
    ir.AttributeType.FLOAT: "value_float",
    ir.AttributeType.FLOATS: "value_floats",
}


class DependsOnCaller(Exception):
    """How a node is spelled in the new opset depends on the attributes of each call."""

    def __init__(self, function: ir.OperatorIdentifier) -> None:
        self.function = function


@dataclass
class Upgrade:
    """One upgrade under way. Facts come from `original`, since `copy` is between two opsets."""

    original: ir.Model
    copy: ir.Model
    version: int
    added_nodes: int = 0

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.original)

    @cached_property
    def values(self) -> dict[str | None, ir.Value]:
        graphs = walk.graphs(self.original)
        return {value.name: value for graph in graphs for value in walk.values(graph)}

    @cached_property
    def calls(self) -> list[ir.Node]:
        nodes = (node for graph in walk.graphs(self.copy) for node in graph)
        return [node for node in nodes if node.op_identifier() in self.copy.functions]

    def fresh_name(self, base: str) -> str:
        self.added_nodes += 1
        name = f"{base}_{self.added_nodes}"
        return self.fresh_name(base) if name in self.values else name


class Step:
    """One node, and the means to edit it. Nodes that are added must be of the final opset."""

    def __init__(self, node: ir.Node, upgrade: Upgrade, function: ir.Function | None) -> None:
        self.node = node
        self.version = upgrade.version
        self._upgrade = upgrade
        self._function = function

    def input(self, index: int) -> ir.Value | None:
        return self.node.inputs[index] if index < len(self.node.inputs) else None

    def data_shape(self) -> tuple[Dim, ...] | None:
        return self._upgrade.shapes.shape(self._original_data())

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        if found is not None and found.is_ref():
            raise self.needs_caller(f"its attribute '{name}' is a reference")
        return default if found is None else found.value

    def set_attribute(self, name: str, value: Any) -> None:
        self.node.attributes[name] = ir.convenience.convert_attribute(name, value)

    def set_input(self, index: int, value: ir.Value | None) -> None:
        self.node.resize_inputs(max(index + 1, len(self.node.inputs)))
        self.node.replace_input_with(index, value)

    def take_attribute(self, name: str) -> ir.Value | None:
        """Remove an attribute, and return an int64 or float32 constant that holds it."""
        found = self.node.attributes.pop(name, None)
        if found is None:
            return None
        if not found.is_ref():
            is_int = found.type in (ir.AttributeType.INT, ir.AttributeType.INTS)
            return self.constant(np.array(found.value, np.int64 if is_int else np.float32))
        if self.version < _FIRST_WITH_LITERAL_CONSTANTS or not self._is_always_given(found):
            raise self.needs_caller(f"its attribute '{name}' is a reference")
        literal = ir.RefAttr(_LITERALS[found.type], found.ref_attr_name or "", found.type)
        return self.before("Constant", [], attributes=[literal])

    def in_data_type(self, value: ir.Value) -> ir.Value:
        """A float32 `value`, cast to the type of the node's first input."""
        dtype = self._upgrade.shapes.dtype(self._original_data())
        if dtype == ir.DataType.FLOAT:
            return value
        if dtype is not None:
            return self.before("Cast", [value], attributes=[ir.AttrInt64("to", dtype)])
        if self.version < _FIRST_WITH_CAST_LIKE:
            raise self.needs_caller("the type of its input is unknown")
        return self.before("CastLike", [value, self.input(0)])

    def constant(self, array: npt.NDArray[Any]) -> ir.Value:
        return self.before("Constant", [], attributes=[ir.AttrTensor("value", ir.Tensor(array))])

    def before(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Sequence[ir.Attr] = ()
    ) -> ir.Value:
        """Add a node just before this one."""
        added = self._new_node(op_type, inputs, attributes)
        self.node.prepend(added)
        return added.outputs[0]

    def become(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Sequence[ir.Attr] = ()
    ) -> None:
        """Turn this node into another, which keeps its name, its metadata and its outputs."""
        self.node.op_type = op_type
        self.node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            self.node.replace_input_with(index, value)
        self.node.attributes.clear()
        self.node.attributes.update({attribute.name: attribute for attribute in attributes})

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"the {self.node.op_type} node '{self.node.name or self.node.outputs[0].name}' cannot "
            f"be brought to opset {self.version}: {reason}; export the model at that opset"
        )

    def needs_caller(self, reason: str) -> Exception:
        """Inside a function, what is missing can be had by inlining it."""
        if self._function is None:
            return self.refusal(reason)
        return DependsOnCaller(self._function.identifier())

    def _new_node(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Sequence[ir.Attr]
    ) -> ir.Node:
        name = self._upgrade.fresh_name(f"{self.node.outputs[0].name}_{op_type.lower()}")
        return ir.Node("", op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name)

    def _original_data(self) -> ir.Value:
        data = self.input(0)
        return self._upgrade.values[data.name if data else None]

    def _is_always_given(self, reference: ir.Attr) -> bool:
        if self._function is None:
            return False
        name = reference.ref_attr_name or ""
        declared = self._function.attributes.get(name)
        has_default = declared is not None and declared.value is not None
        identifier = self._function.identifier()
        return has_default or all(
            name in call.attributes and not call.attributes[name].is_ref()
            for call in self._upgrade.calls
            if call.op_identifier() == identifier
        )
