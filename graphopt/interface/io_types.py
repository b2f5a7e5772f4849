"""Gives float inputs and outputs another float type, with a Cast for each."""

from collections.abc import Mapping

import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.spelling import matches, unknown
from graphopt.files.ports import required_inputs
from graphopt.interface.wrapping import connect, take_place_of

_TYPES = {"float16": ir.DataType.FLOAT16, "float32": ir.DataType.FLOAT}


def set_io_types(model: ir.Model, types: Mapping[str, str]) -> None:
    """`types` has a type for each glob of names. Ports of other kinds than float are left alone."""
    ports = [*required_inputs(model), *model.graph.outputs]
    floats = [v for v in ports if isinstance(v.type, ir.TensorType) and v.dtype in _TYPES.values()]
    wanted: dict[ir.Value, ir.DataType] = {}
    for glob, name in types.items():
        if (dtype := _TYPES.get(name.strip().lower())) is None:
            raise InputError(f"--io-type {glob}={name} is not a type; choose float16 or float32")
        found = [v for v in floats if matches(v.name or "", glob)]
        if not found:
            raise InputError(unknown("float input or output", glob, [v.name or "" for v in floats]))
        wanted |= dict.fromkeys(found, dtype)
    for value, dtype in wanted.items():
        if value.dtype != dtype:
            outer = take_place_of(value, model)
            outer.type = ir.TensorType(dtype)
            to = value.dtype if outer.is_graph_input() else dtype
            connect(outer, value, "Cast", ir.AttrInt64("to", to or 0), model.graph)
    model.graph.sort()
