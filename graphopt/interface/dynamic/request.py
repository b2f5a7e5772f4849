"""Reads `--dynamic`: which axes of which inputs take each new name."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.spelling import unknown
from graphopt.files.ports import describe, is_fixed, required_inputs
from graphopt.graph.shapes import Shapes
from graphopt.graph.shapes.symbols import declared_name


def dynamic_axes(model: ir.Model, arguments: Sequence[str]) -> dict[str, dict[str, int]]:
    """For each new name, the inputs and axes that take it. An input may be a glob."""
    inputs = {value.name or "": value for value in required_inputs(model)}
    axes: dict[str, dict[str, int]] = defaultdict(dict)
    for argument in arguments:
        if not (
            found := re.fullmatch(r"\s*(.+?)\s*:\s*(-?\d{1,9})\s*=\s*([^\W\d]\w*)\s*", argument)
        ):
            raise InputError(
                f"cannot read --dynamic {argument}; write INPUT:AXIS=NAME, as in x:0=batch"
            )
        glob, axis, name = found[1], int(found[2]), found[3]
        if not (names := [glob] if glob in inputs else fnmatch.filter(inputs, glob)):
            raise InputError(unknown("input", glob, inputs))
        for each in names:
            shape = inputs[each].shape or ()
            if not -len(shape) <= axis < len(shape) or shape[axis] == 0:
                raise InputError(
                    f"--dynamic {argument}: '{each}' is {describe(inputs[each])}, which has no "
                    f"axis {axis} with elements; choose another"
                )
            if axes[name].setdefault(each, axis % len(shape)) != axis % len(shape):
                raise InputError(f"--dynamic gives '{name}' to two axes of '{each}'; keep one")
    return axes


def fix_open_axes(
    model: ir.Model,
    requests: Mapping[str, dict[str, int]],
    runs: Callable[[], Sequence[Mapping[str, Sequence[int]]]],
) -> None:
    """Give each chosen axis the one length with which the model `runs`, if it declares none.

    Other inputs that use the same name for an axis are chosen with it.
    """
    inputs = {value.name or "": value for value in required_inputs(model) if value.shape}
    dims = {port: list(value.shape or ()) for port, value in inputs.items()}
    for name, chosen in requests.items():
        shared = {declared_name(dims[port][axis]) for port, axis in chosen.items()} - {None}
        for port, shape in dims.items():
            for axis in (at for at, dim in enumerate(shape) if declared_name(dim) in shared):
                chosen.setdefault(port, axis)
        for port, axis in chosen.items():
            if is_fixed(dims[port][axis]):
                continue
            lengths = _lengths_in_outputs(model, shared) or {each[port][axis] for each in runs()}
            if len(lengths) != 1:
                raise InputError(
                    f"--dynamic: '{port}' is {describe(inputs[port])}, which has no fixed axis "
                    f"{axis}; if a size is baked in even so, state it with --dim or --shape too"
                )
            dims[port][axis] = lengths.pop()
            inputs[port].shape = ir.Shape(dims[port])
        if len({dims[port][axis] for port, axis in chosen.items()}) > 1:
            raise InputError(f"--dynamic: the axes for '{name}' differ in size; name them apart")
    if taken := [str(dim) for shape in dims.values() for dim in shape if str(dim) in requests]:
        raise InputError(
            f"--dynamic: the model has a size '{taken[0]}' already; choose another name"
        )


def _lengths_in_outputs(model: ir.Model, names: Collection[str | None]) -> set[int]:
    """The numbers that the outputs have, where they declare one of `names`."""
    shapes = Shapes(model)
    return {
        length
        for value in model.graph.outputs
        for dim, length in zip(value.shape or (), shapes.shape(value) or (), strict=False)
        if isinstance(length, int) and declared_name(dim) in names
    }
