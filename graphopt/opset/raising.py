"""The steps up: each takes a node of the version before, and drafts it in the new one."""

from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.graph.axes.settings import operand, operands, optional_operand
from graphopt.graph.builder import Builder
from graphopt.graph.dataflow import nested
from graphopt.graph.decline import Decline
from graphopt.graph.schemas import signature
from graphopt.opset.step import Outputs, Step, cast, length

# What one step knows of a node that it drafts, and a later one needs.
_ONLY_ENLARGES, _ZEROS_ARE_SIZES = "graphopt.only_enlarges", "graphopt.zeros_are_sizes"
_FIRST_WITH_LITERAL_CONSTANTS = 12
_MOVES = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def refused(reason: str) -> Step:
    def step(rw: Builder, node: ir.Node) -> Outputs:
        raise Decline(reason)

    return step


def to_inputs(rw: Builder, node: ir.Node) -> Outputs:
    """Attributes have become the inputs of the same names."""
    formal = signature(node.op_type, "", rw.opset)
    assert formal is not None
    moved = {name: _as_input(rw, node, name) for name in node.attributes if name in formal.inputs}
    return rw.copy(node, **moved).outputs if moved else None


def _as_input(rw: Builder, node: ir.Node, name: str) -> ir.Value | None:
    attribute = node.attributes[name]
    if attribute.ref_attr_name and rw.opset >= _FIRST_WITH_LITERAL_CONSTANTS:
        if not _is_always_given(rw.model, attribute.ref_attr_name):
            raise Decline(f"{name} is not set by every call")
        literal = f"value_{attribute.type.name.lower()}"
        reference = ir.RefAttr(literal, attribute.ref_attr_name, attribute.type)
        return rw.op.Constant(**{literal: reference})
    if (setting := rw.attribute(node, name)) == ():
        return None
    value = rw.value(setting)
    is_like_data = attribute.type is ir.AttributeType.FLOAT
    return cast(rw, value, rw.dtype(operand(node))) if is_like_data else value


def _is_always_given(model: ir.Model, name: str) -> bool:
    """Whether each call of a function with this attribute, and no default for it, sets it."""
    functions = model.functions
    for call in (node for owner in (model.graph, *functions.values()) for node in nested(owner)):
        function = functions.get(call.op_identifier())
        default = None if function is None else function.attributes.get(name)
        if default is not None and call.attributes.get(name, default).value is None:
            return False
    return True


def batch_norm_9(rw: Builder, node: ir.Node) -> Outputs:
    if rw.attribute(node, "spatial", 1) != 1:
        raise Decline("spatial=0 no longer exists")
    return rw.copy(node, spatial=None).outputs if "spatial" in node.attributes else None


def top_k_10(rw: Builder, node: ir.Node) -> Outputs:
    return rw.copy(node, node.inputs[0], [rw.attribute(node, "k")], k=None).outputs


def upsample_10(rw: Builder, node: ir.Node) -> Outputs:
    resize = rw.node("Resize", *node.inputs, mode=node.attributes.get("mode"))
    resize.meta[_ONLY_ENLARGES] = True
    return resize.outputs


def pad_11(rw: Builder, node: ir.Node) -> Outputs:
    fill = _as_input(rw, node, "value") if rw.attribute(node, "value") else None
    return rw.copy(node, pads=_as_input(rw, node, "pads"), constant_value=fill, value=None).outputs


def resize_11(rw: Builder, node: ir.Node) -> Outputs:
    """The old operator had asymmetric coordinates, and rounded up only on axes that it shrank."""
    (x, scales), mode = operands(node), rw.attribute(node, "mode")

    def resized(x: ir.Value, scales: ir.Value, rounding: str | None) -> ir.Value:
        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        return rw.op.Resize(x, np.zeros(0, np.float32), scales, mode=mode, **settings)

    factors = rw.constant(scales)
    if mode != "nearest":
        return [resized(x, scales, None)]
    if _ONLY_ENLARGES in node.meta or (factors is not None and factors.min() >= 1):
        return [resized(x, scales, "floor")]
    if factors is not None and factors.max() <= 1:
        return [resized(x, scales, "ceil")]
    return [resized(resized(x, rw.op.Min(scales, 1.0), "ceil"), rw.op.Max(scales, 1.0), "floor")]


def scatter_11(rw: Builder, node: ir.Node) -> Outputs:
    return [rw.op.ScatterElements(*node.inputs, **node.attributes)]


def resize_13(rw: Builder, node: ir.Node) -> Outputs:
    """Empty tensors stood for the operands that are now left out."""
    mode = rw.attribute(node, "coordinate_transformation_mode")
    if mode == "tf_half_pixel_for_nn":
        raise Decline("tf_half_pixel_for_nn no longer exists")
    x, roi, scales = node.inputs[:3]
    sizes = optional_operand(node, 3)
    if sizes is not None and rw.shapes.shape(sizes) == (0,):
        sizes = None
    roi = roi if mode == "tf_crop_and_resize" else None
    return rw.copy(node, x, roi, None if sizes else scales, sizes).outputs


def softmax_13(rw: Builder, node: ir.Node) -> Outputs:
    """The old operator worked on all axes from `axis` on, and the new works on that one alone."""
    [x], axis = operands(node), node.attributes.get("axis", ir.AttrInt64("axis", 1))
    if not axis.is_ref():
        shape = None if axis.value == -1 else rw.shapes.shape(x)
        if axis.value == -1 or (shape and all(dim == 1 for dim in shape[axis.value :][1:])):
            return None if "axis" in node.attributes else rw.copy(node, axis=axis).outputs
    rows = rw.copy(node, rw.op.Flatten(x, axis=axis), axis=None).outputs[0]
    restored = rw.node("Reshape", rows, rw.op.Shape(x))
    restored.meta[_ZEROS_ARE_SIZES] = True
    return restored.outputs


def batch_norm_14(rw: Builder, node: ir.Node) -> None:
    if any(output.name for output in node.outputs[1:]):
        raise Decline("its training outputs have changed")


def reshape_14(rw: Builder, node: ir.Node) -> Outputs:
    return rw.copy(node, allowzero=1).outputs if _ZEROS_ARE_SIZES in node.meta else None


def roi_align_16(rw: Builder, node: ir.Node) -> Outputs:
    return rw.copy(node, coordinate_transformation_mode="output_half_pixel").outputs


def split_18(rw: Builder, node: ir.Node) -> Outputs:
    return (
        None if optional_operand(node, 1) else rw.copy(node, num_outputs=len(node.outputs)).outputs
    )


def dft_20(rw: Builder, node: ir.Node) -> Outputs:
    return to_inputs(rw, node) or rw.copy(node, axis=1).outputs


def grid_sample_20(rw: Builder, node: ir.Node) -> Outputs:
    return rw.copy(node, mode=rw.attribute(node, "mode").removeprefix("bi")).outputs


def group_norm_21(rw: Builder, node: ir.Node) -> Outputs:
    """Scale and bias had an entry for each group, and now have one for each channel."""
    x, *per_group = operands(node)
    channels = length(rw, x, 1)
    group_size = rw.op.Div(channels, rw.attribute(node, "num_groups"))
    groups = rw.op.Div(rw.op.Range(0, channels, 1), group_size)
    return rw.copy(node, x, *(rw.op.Gather(each, groups) for each in per_group)).outputs


def dequantize_21(rw: Builder, node: ir.Node) -> Outputs:
    """Quantizes again after each move of the result, which changes no value.

    ONNX Runtime does so itself, and from this opset on cannot load what it makes of int8.
    """
    x, scale, *zero = operands(node)
    is_activation = rw.shapes.dtype(x) == ir.DataType.INT8 and rw.tensor(x) is None
    if not (is_activation and zero and rw.shapes.shape(scale) in ((), (1,))):
        return None
    values = [node.outputs[0]]
    for value in values:  # grows as it is read
        moves = (use.node for use in value.uses() if use.idx == 0 and use.node.op_type in _MOVES)
        values += [move.outputs[0] for move in moves if move.graph is node.graph]
    return {
        value: rw.op.DequantizeLinear(rw.op.QuantizeLinear(value, scale, *zero), scale, *zero)
        for value in values[1:]
        if {user.op_type for user in value.consumers()} != {"QuantizeLinear"}
    }


def cast_24(rw: Builder, node: ir.Node) -> None:
    to: Any = rw.attribute(node, "to") or rw.shapes.dtype(operands(node)[-1])
    has_no_infinity = to in (ir.DataType.FLOAT8E4M3FNUZ, ir.DataType.FLOAT8E5M2FNUZ)
    if has_no_infinity and rw.attribute(node, "saturate"):
        raise Decline("it turns infinity into NaN before opset 24, and saturates from then on")


def hamming_window_29(rw: Builder, node: ir.Node) -> Outputs:
    return rw.copy(node, alpha=25 / 46, beta=21 / 46).outputs
