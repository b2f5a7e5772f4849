"""Moves the preprocessing of pictures into the model, which then takes bytes."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from graphopt.base.errors import Inapplicable, InputError
from graphopt.base.types import Array
from graphopt.files.pictures import PICTURE_FORM, PictureForm
from graphopt.interface.images import FIRST, LAST, PERM_TO, find_images
from graphopt.interface.wrapping import map_port, note_step


def take_pixels(model: ir.Model, order: str, form: PictureForm) -> list[str]:
    """Make each float picture input uint8, with its channels last and in `order`."""
    if (order := order.lower()) not in ("rgb", "bgr"):
        raise InputError(f"--take-pixels {order} is not an order of channels; choose rgb or bgr")
    images = {
        value: axis
        for value, axis in find_images(model).items()
        if value.is_graph_input() and value.dtype and value.dtype.is_floating_point()
        if value.shape and not (isinstance(count := value.shape[axis], int) and count not in (1, 3))
    }
    if not images:
        raise Inapplicable(
            "--take-pixels: no input is a 4-D float picture of one or three channels; leave it out",
            "take_pixels",
        )
    names = [value.name or "" for value in images]
    for value, axis in images.items():
        mean, std = form.by_channel(1 if value.shape and value.shape[axis] == 1 else 3)
        channels = np.arange(len(mean))[:: 1 if form.is_bgr == (order == "bgr") else -1]
        piece = _preprocessing(model, value, axis == FIRST, mean, std, channels)
        [pixels] = map_port(model, value, piece)
        pixels.meta[PICTURE_FORM] = replace(form, is_bgr=order == "bgr")
        note_step(pixels, partial(_as_pixels, axis == FIRST, mean, std, channels))
    return names


def _preprocessing(
    model: ir.Model, value: ir.Value, is_first: bool, mean: Array, std: Array, channels: Array
) -> ir.Model:
    """The mean goes first. What follows it folds into a Conv even if that pads with zeros."""
    assert value.shape is not None and value.dtype is not None
    sizes = [value.shape[axis] for axis in (PERM_TO[LAST] if is_first else range(4))]
    shape = ir.Shape([*sizes[:3], len(mean)])
    x = pixels = ir.Value(name=value.name, type=ir.TensorType(ir.DataType.UINT8), shape=shape)
    tape = ir.tape.Tape()

    def constant(name: str, array: Array) -> ir.Value:
        return tape.initializer(ir.tensor(np.ascontiguousarray(array)), name=name)

    x = tape.op("Transpose", [x], {"perm": list(PERM_TO[FIRST])})
    x = tape.op("Cast", [x], {"to": int(ir.DataType.FLOAT)})
    x = tape.op("Sub", [x, constant("mean", mean[channels, None, None])])
    if channels[0]:
        x = tape.op("Gather", [x, constant("order", channels.astype(np.int64))], {"axis": 1})
    x = tape.op("Mul", [x, constant("scale", 1 / std[:, None, None])])
    x = x if is_first else tape.op("Transpose", [x], {"perm": list(PERM_TO[LAST])})
    x = tape.op("Cast", [x], {"to": int(value.dtype)})
    graph = ir.Graph([pixels], [x], nodes=tape.nodes, initializers=tape.initializers)
    return ir.Model(graph, ir_version=model.ir_version)


def _as_pixels(is_first: bool, mean: Array, std: Array, channels: Array, sample: Array) -> Array:
    if sample.dtype.kind != "f":
        raise TypeError("it holds pixels already")
    pixels = (sample.transpose(PERM_TO[LAST]) if is_first else sample) * std + mean
    return np.asarray(np.rint(pixels).clip(0, 255).astype(np.uint8)[..., channels])
