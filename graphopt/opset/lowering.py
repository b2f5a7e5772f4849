"""Respells a model for an older opset, once it holds only operators that exist there."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.files.load import load
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import nested
from graphopt.graph.schemas import signature
from graphopt.graph.shapes import Shapes
from graphopt.opset.step import Step, Upgrade

LOWEST_OPSET = 11
# They matter only for types or operands that are refused on their own account.
_HARMLESS = ("saturate", "round_mode", "num_outputs", "allowzero")


def cannot_lower(node: ir.Node, version: int, reason: str) -> InputError:
    return InputError(
        f"the {node.op_type} node '{node.name or node.outputs[0].name}' cannot be lowered to opset "
        f"{version}: {reason}; choose a higher --opset, or export the model at that opset"
    )


def respell(model: ir.Model, version: int) -> ir.Model:
    """A copy of `model`, which has no functions, at the older opset `version`."""
    current, lowered = model.opset_imports[""], load(model)
    upgrade = Upgrade(model, lowered, version)
    for original, node in list(zip(nested(model.graph), nested(lowered.graph), strict=True)):
        if node.domain:
            continue
        new, old = (onnx.defs.get_schema(node.op_type, opset) for opset in (current, version))
        if new.since_version > version:
            step = Step(node, upgrade, None)
            for (op_type, changed), adapt in _ADAPTERS.items():
                if op_type == node.op_type and version < changed <= current:
                    adapt(step)
            _move_inputs(node, original, upgrade.shapes, new, old, version)
            _drop_attributes(node, old, current, version)
            _require_types(node, original, upgrade.shapes, old, version)
        node.version = None
    lowered.opset_imports[""] = version
    fitting = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    lowered.ir_version = min(lowered.ir_version, fitting)
    return load(lowered)


def _move_inputs(
    node: ir.Node, original: ir.Node, shapes: Shapes, new: Any, old: Any, version: int
) -> None:
    """Inputs that the old operator lacks were attributes, or must be absent."""
    for at in range(len(old.inputs), min(len(node.inputs), len(new.inputs))):
        name, value = new.inputs[at].name, original.inputs[at]
        if value is None or node.inputs[at] is None:
            continue
        tensor, contents = constant_tensor(value), shapes.contents(value)
        if tensor is not None:
            setting = tensor.numpy()
        elif contents is not None and all(isinstance(item, int) for item in contents):
            setting = np.array(contents, np.int64)
        else:
            raise cannot_lower(node, version, f"its input '{name}' is not a constant")
        if name not in old.attributes:
            if setting.any():
                raise cannot_lower(node, version, f"it has no input '{name}' there")
        elif setting.size:
            kind = ir.AttributeType(int(old.attributes[name].type))
            plain = setting.ravel().tolist() if kind is ir.AttributeType.INTS else setting.item()
            node.attributes[name] = ir.Attr(name, kind, plain)
    if len(new.inputs) > len(old.inputs):
        node.resize_inputs(min(len(node.inputs), len(old.inputs)))


def _drop_attributes(node: ir.Node, old: Any, current: int, version: int) -> None:
    formal = signature(node.op_type, "", current)
    for name in [name for name in node.attributes if name not in old.attributes]:
        setting = node.attributes.pop(name).value
        is_default = formal is not None and formal.defaults.get(name) == setting
        is_idle = (name == "dilations" and set(setting) == {1}) or (
            name == "noop_with_empty_axes" and "axes" in node.attributes
        )
        if not (is_default or is_idle or name in _HARMLESS):
            raise cannot_lower(node, version, f"it has no attribute '{name}' there")


def _require_types(
    node: ir.Node, original: ir.Node, shapes: Shapes, old: Any, version: int
) -> None:
    allowed = {each.type_param_str: each.allowed_type_strs for each in old.type_constraints}
    ports = [*zip(old.inputs, original.inputs, strict=False)]
    ports += zip(old.outputs, original.outputs, strict=False)
    for formal, value in ports:
        dtype = shapes.dtype(value) if value and formal.type_str in allowed else None
        if dtype and f"tensor({dtype.name.lower()})" not in allowed[formal.type_str]:
            raise cannot_lower(node, version, f"it takes no {dtype.name.lower()} there")


def _refusing(name: str, *settings: str) -> Callable[[Step], None]:
    def adapt(step: Step) -> None:
        if (setting := step.attribute(name)) in settings:
            raise cannot_lower(step.node, step.version, f"it has no {name} '{setting}' there")

    return adapt


def _last_axis(step: Step) -> None:
    """The default was another. Other axes have been moved to the end before."""
    step.set_attribute("axis", -1)


def _resize_13(step: Step) -> None:
    for position in (1, 2):
        if step.input(position) is None:
            step.set_input(position, step.constant(np.zeros(0, np.float32)))


def _reshape_14(step: Step) -> None:
    target = constant_tensor(step.input(1))
    if step.attribute("allowzero") and target is not None and 0 in target.numpy():
        raise cannot_lower(step.node, step.version, "a 0 in its shape copies a size there")


def _constant_12(step: Step) -> None:
    if (tensor := constant_tensor(step.node.outputs[0])) is not None:
        step.become("Constant", [], [ir.AttrTensor("value", tensor)])


def _roi_align_16(step: Step) -> None:
    if step.attribute("coordinate_transformation_mode") != "output_half_pixel":
        raise cannot_lower(step.node, step.version, "it does not shift by half a pixel there")
    del step.node.attributes["coordinate_transformation_mode"]


def _dft_20(step: Step) -> None:
    if step.input(2) is None:
        step.set_attribute("axis", -2)


def _grid_sample_20(step: Step) -> None:
    if (mode := step.attribute("mode")) in ("linear", "cubic"):
        step.set_attribute("mode", f"bi{mode}")


_ADAPTERS: dict[tuple[str, int], Callable[[Step], None]] = {
    ("Constant", 12): _constant_12,
    **{(op_type, 13): _last_axis for op_type in ("Hardmax", "LogSoftmax", "Softmax")},
    ("Resize", 13): _resize_13,
    ("Reshape", 14): _reshape_14,
    ("RoiAlign", 16): _roi_align_16,
    ("ScatterElements", 18): _refusing("reduction", "max", "min"),
    ("ScatterND", 18): _refusing("reduction", "max", "min"),
    ("Pad", 19): _refusing("mode", "wrap"),
    ("Resize", 19): _refusing("coordinate_transformation_mode", "half_pixel_symmetric"),
    ("DFT", 20): _dft_20,
    ("GridSample", 20): _grid_sample_20,
}
