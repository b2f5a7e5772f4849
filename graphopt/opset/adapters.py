"""What must be done to a node at each opset that changed its operator.

An operator needs nothing if it only gained types, or attributes that default to the old meaning.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from graphopt.graph.constants import constant_tensor
from graphopt.opset.step import Step

Adapter = Callable[[Step], None]

_WAS_UPSAMPLE = "graphopt.was_upsample"
_REDUCTIONS_CHANGED_AT_18 = (
    "ReduceL1",
    "ReduceL2",
    "ReduceLogSum",
    "ReduceLogSumExp",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceProd",
    "ReduceSumSquare",
)


def _to_inputs(*names: str, typed: tuple[str, ...] = ()) -> Adapter:
    """Attributes became the inputs after the first; the `typed` ones have the type of that one."""

    def adapt(step: Step) -> None:
        for index, name in enumerate(names, start=1):
            if (value := step.take_attribute(name)) is not None:
                step.set_input(index, step.in_data_type(value) if name in typed else value)

    return adapt


def _axes_to_input(step: Step) -> None:
    axes = step.node.attributes.get("axes")
    if axes is not None and not axes.is_ref() and not axes.value:
        del step.node.attributes["axes"]  # an empty list meant all axes
    _to_inputs("axes")(step)


def _renamed(op_type: str) -> Adapter:
    def adapt(step: Step) -> None:
        step.node.op_type = op_type

    return adapt


def _old_defaults(**defaults: object) -> Adapter:
    """New attributes have defaults that differ from the old behaviour."""

    def adapt(step: Step) -> None:
        for name, value in defaults.items():
            step.set_attribute(name, value)

    return adapt


def _batch_norm_9(step: Step) -> None:
    if step.attribute("spatial", 1) != 1:
        raise step.refusal("spatial=0 no longer exists")
    step.node.attributes.pop("spatial", None)


def _batch_norm_14(step: Step) -> None:
    if any(output.name for output in step.node.outputs[1:]):
        raise step.refusal("its training outputs have changed")


def _scan_9(step: Step) -> None:
    raise step.refusal("Scan no longer has a batch axis")


def _dropout_10(step: Step) -> None:
    if any(mask.uses() or mask.is_graph_output() for mask in step.node.outputs[1:]):
        raise step.refusal("its mask has become boolean")
    step.node.resize_outputs(1)


def _top_k_10(step: Step) -> None:
    step.set_attribute("k", [step.attribute("k")])
    _to_inputs("k")(step)


def _pad_11(step: Step) -> None:
    value = step.node.attributes.get("value")
    if value is not None and value.value == 0:
        del step.node.attributes["value"]
    _to_inputs("pads", "value", typed=("value",))(step)


def _resize_11(step: Step) -> None:
    """The old operator had asymmetric coordinates, and rounded up only on axes that it shrank."""
    data, scales = step.node.inputs
    roi = step.constant(np.zeros(0, np.float32)) if step.version < 13 else None
    mode = step.attribute("mode", "nearest")

    def attributes(rounding: str) -> list[ir.Attr]:
        chosen = {"coordinate_transformation_mode": "asymmetric", "mode": mode}
        if mode == "nearest":
            chosen["nearest_mode"] = rounding
        return [ir.AttrString(name, value) for name, value in chosen.items()]

    known = constant_tensor(scales) if scales is not None else None
    only_enlarges = _WAS_UPSAMPLE in step.node.meta or (known and known.numpy().min() >= 1)
    if mode != "nearest" or only_enlarges:
        step.become("Resize", [data, roi, scales], attributes("floor"))
    elif known and known.numpy().max() <= 1:
        step.become("Resize", [data, roi, scales], attributes("ceil"))
    else:
        one = step.constant(np.array(1, np.float32))
        shrunk = step.before(
            "Resize", [data, roi, step.before("Min", [scales, one])], attributes("ceil")
        )
        step.become("Resize", [shrunk, roi, step.before("Max", [scales, one])], attributes("floor"))


def _upsample_10(step: Step) -> None:
    step.node.op_type = "Resize"
    step.node.meta[_WAS_UPSAMPLE] = True


def _resize_13(step: Step) -> None:
    if step.attribute("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise step.refusal("tf_half_pixel_for_nn no longer exists")
    if step.input(3) is not None:
        step.set_input(2, None)  # an empty tensor stood for no scales


def _softmax_13(step: Step) -> None:
    """The old operator worked on all axes from `axis` on, and the new works on that one alone."""
    axis = step.node.attributes.get("axis", ir.AttrInt64("axis", 1))
    if not axis.is_ref():
        shape = None if axis.value == -1 else step.data_shape()
        if axis.value == -1 or (shape and all(dim == 1 for dim in shape[axis.value :][1:])):
            step.node.attributes["axis"] = axis
            return
    data = step.input(0)
    rows = step.before(step.node.op_type, [step.before("Flatten", [data], [axis])])
    keep_zeros = [ir.AttrInt64("allowzero", 1)] if step.version >= 14 else []
    step.become("Reshape", [rows, step.before("Shape", [data])], keep_zeros)


def _split_18(step: Step) -> None:
    if step.input(1) is None:
        step.set_attribute("num_outputs", len(step.node.outputs))


def _dft_20(step: Step) -> None:
    step.node.attributes.setdefault("axis", ir.AttrInt64("axis", 1))
    step.set_input(2, step.take_attribute("axis"))


def _grid_sample_20(step: Step) -> None:
    if mode := step.attribute("mode"):
        step.set_attribute("mode", mode.removeprefix("bi"))


def _group_norm_21(step: Step) -> None:
    """Scale and bias had an entry for each group, and now have one for each channel."""
    groups = step.attribute("num_groups")

    def ints(*values: int) -> ir.Value:
        return step.constant(np.array(values, np.int64))

    channel_axis = [ir.AttrInt64("start", 1), ir.AttrInt64("end", 2)]
    channels = step.before("Shape", [step.input(0)], channel_axis)
    group_size = step.before("Div", [channels, ints(groups)])
    for index in (1, 2):
        column = step.before("Reshape", [step.input(index), ints(groups, 1)])
        repeated = step.before("Expand", [column, group_size])
        step.set_input(index, step.before("Reshape", [repeated, ints(-1)]))


ADAPTERS: dict[tuple[str, int], Adapter] = {
    ("BatchNormalization", 9): _batch_norm_9,
    ("Scan", 9): _scan_9,
    ("Upsample", 9): _to_inputs("scales"),
    ("Dropout", 10): _dropout_10,
    ("Slice", 10): _to_inputs("starts", "ends", "axes"),
    ("TopK", 10): _top_k_10,
    ("Upsample", 10): _upsample_10,
    ("Clip", 11): _to_inputs("min", "max", typed=("min", "max")),
    ("Pad", 11): _pad_11,
    ("Resize", 11): _resize_11,
    ("Scatter", 11): _renamed("ScatterElements"),
    ("Dropout", 12): _to_inputs("ratio"),
    ("Hardmax", 13): _softmax_13,
    ("LogSoftmax", 13): _softmax_13,
    ("ReduceSum", 13): _axes_to_input,
    ("Resize", 13): _resize_13,
    ("Softmax", 13): _softmax_13,
    ("Split", 13): _to_inputs("split"),
    ("Squeeze", 13): _axes_to_input,
    ("Unsqueeze", 13): _to_inputs("axes"),
    ("BatchNormalization", 14): _batch_norm_14,
    ("RoiAlign", 16): _old_defaults(coordinate_transformation_mode="output_half_pixel"),
    **{(op_type, 18): _axes_to_input for op_type in _REDUCTIONS_CHANGED_AT_18},
    ("Split", 18): _split_18,
    ("DFT", 20): _dft_20,
    ("GridSample", 20): _grid_sample_20,
    ("GroupNormalization", 21): _group_norm_21,
    ("HammingWindow", 29): _old_defaults(alpha=25 / 46, beta=21 / 46),
}
