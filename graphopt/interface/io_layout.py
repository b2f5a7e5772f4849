"""Gives a model's image inputs and outputs another layout, with a Transpose for each."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from graphopt.base.errors import Inapplicable
from graphopt.interface.images import FIRST, LAST, PERM_TO, find_images
from graphopt.interface.wrapping import connect, note_step, take_place_of

_CHANNEL_AXIS = {"nchw": FIRST, "nhwc": LAST}


def set_io_layout(model: ir.Model, layout: str) -> list[str]:
    """Make the images of the interface "nchw" or "nhwc". Returns the names of those that change."""
    images = find_images(model)
    if not images:
        raise Inapplicable(
            f"--io-layout {layout}: no input or output of the model is a 4-D image; leave it out, "
            "or give an input of unknown rank its sizes with --shape",
            "io_layout",
        )
    wanted = _CHANNEL_AXIS[layout]
    changed = {value: axis for value, axis in images.items() if axis != wanted}
    names = [value.name or "" for value in changed]
    for value, axis in changed.items():
        outer = take_place_of(value, model)
        outer.shape, is_input = _permuted(value.shape, PERM_TO[wanted]), outer.is_graph_input()
        if is_input:
            note_step(outer, partial(np.transpose, axes=PERM_TO[wanted]))
        perm = ir.AttrInt64s("perm", PERM_TO[axis if is_input else wanted])
        connect(outer, value, "Transpose", perm, model.graph)
    model.graph.sort()
    return names


def _permuted(shape: ir.Shape | None, perm: Sequence[int]) -> ir.Shape | None:
    if shape is None or len(shape) != len(perm):
        return None
    denotations = [shape.get_denotation(axis) for axis in perm]
    return ir.Shape([shape[axis] for axis in perm], denotations=denotations)
