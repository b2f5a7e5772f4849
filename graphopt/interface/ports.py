"""A model's inputs and outputs: comparing them, and the changes that a user may ask for."""

from collections.abc import Mapping, Sequence
from numbers import Integral

import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.spelling import unknown
from graphopt.files.ports import describe, fits, name_of, required_inputs
from graphopt.graph.shapes import Dim, Shapes

_MAX_SIZE = 2**63 - 1
_DECLARED_SHAPE = "graphopt.declared_shape"


def fix_sizes(
    model: ir.Model, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> None:
    """Fix named sizes, and whole shapes, of the inputs.

    A name that a shape fixes is fixed in the other inputs too, unless they are given shapes.
    """
    inputs = {value.name or "": value for value in model.graph.inputs}
    symbols = dict.fromkeys(
        name for value in inputs.values() for dim in value.shape or () if (name := name_of(dim))
    )
    for name, size in dims.items():
        if name not in symbols:
            raise InputError(unknown("input dimension", name, symbols))
        _check_size(f"--dim {name}", size)
    whole = {_input_named(model, name, inputs): sizes for name, sizes in shapes.items()}
    implied: dict[str, set[int]] = {}
    for value, sizes in whole.items():
        _check_shape(value, sizes, dims)
        for dim, size in zip(value.shape or (), sizes, strict=False):
            if (symbol := name_of(dim)) and symbol != "?":
                implied.setdefault(symbol, set()).add(size)
    known = {name: min(sizes) for name, sizes in implied.items() if len(sizes) == 1} | dict(dims)

    for value in inputs.values():
        if value.shape is None:
            value.shape = ir.Shape(map(int, whole[value])) if value in whole else None
            continue
        shape = value.shape.copy()
        for axis, dim in enumerate(value.shape):
            fixed = whole[value][axis] if value in whole else known.get(name_of(dim) or "")
            shape[axis] = dim if fixed is None else int(fixed)
        value.shape = shape
        _check_default(value)


def _input_named(model: ir.Model, name: str, inputs: Mapping[str, ir.Value]) -> ir.Value:
    required = required_inputs(model)
    if not name and len(required) == 1:
        return required[0]
    if not name:
        raise InputError("--shape needs a name when there are several inputs; write INPUT=SIZES")
    if name not in inputs:
        raise InputError(unknown("input", name, inputs))
    return inputs[name]


def _check_size(option: str, size: object) -> None:
    if not isinstance(size, Integral) or not 0 <= int(size) <= _MAX_SIZE:
        raise InputError(f"{option}: {size!r} is not a size; give a whole number, 0 or more")


def _check_shape(value: ir.Value, sizes: Sequence[int], dims: Mapping[str, int]) -> None:
    option = f"--shape {value.name}={','.join(map(str, sizes))}"
    for size in sizes:
        _check_size(option, size)
    if not isinstance(value.type, ir.TensorType):
        raise InputError(f"{option}: that input is not a tensor; leave it out")
    if not fits(value, sizes):
        raise InputError(
            f"{option} does not fit that input, which is {describe(value)}; "
            "keep its rank and its fixed sizes"
        )
    for dim, size in zip(value.shape or (), sizes, strict=False):
        if dims.get(name_of(dim) or "", size) != size:
            raise InputError(f"{option} contradicts --dim {dim}; make them agree")


def _check_default(value: ir.Value) -> None:
    if value.const_value is not None and not fits(value, value.const_value.shape.numpy()):
        raise InputError(
            f"input '{value.name}' has a default of shape {value.const_value.shape}, which "
            f"does not fit {describe(value)}; leave that size dynamic"
        )


def interface_differences(a: ir.Model, b: ir.Model) -> list[str]:
    """How the interface of `b` differs from that of `a`, a sentence for each difference.

    Sizes declared on outputs are only annotations, and are not compared.
    """
    differences = []
    for kind, old, new in (
        ("input", a.graph.inputs, b.graph.inputs),
        ("output", a.graph.outputs, b.graph.outputs),
    ):
        old_names, new_names = [v.name for v in old], [v.name for v in new]
        if old_names != new_names:
            differences.append(f"the {kind}s are {new_names} instead of {old_names}")
        by_name = {value.name: value for value in new}
        for before in old:
            after = by_name.get(before.name)
            if after is not None and (change := _change(before, after, kind == "input")):
                differences.append(f"{kind} '{before.name}' {change}")
    return differences


def untie_names(model: ir.Model, shapes: Shapes) -> None:
    """Name after its input and axis each size that shares its name with an unrelated one."""
    holders: dict[str | None, dict[Dim, list[tuple[ir.Value, int]]]] = {}
    for value in model.graph.inputs:
        pairs = zip(value.shape or (), shapes.shape(value) or (), strict=False)
        for axis, (declared, size) in enumerate(pairs):
            if not isinstance(declared, int):
                holders.setdefault(declared.value, {}).setdefault(size, []).append((value, axis))
    for name, sizes in holders.items():
        for size, places in sizes.items() if name and len(sizes) > 1 else ():
            for value, axis in places if str(size) != name else ():
                assert value.shape is not None
                value.meta.setdefault(_DECLARED_SHAPE, value.shape)
                value.shape = value.shape.copy()
                value.shape[axis] = f"{places[0][0].name}_{places[0][1]}"


def calling_differences(a: ir.Model, b: ir.Model) -> list[str]:
    """Why `b` cannot be called in place of `a`: other names, or other element types."""
    differences = []
    for kind, old, new in (
        ("input", required_inputs(a), required_inputs(b)),
        ("output", a.graph.outputs, b.graph.outputs),
    ):
        old_names, new_names = [v.name for v in old], [v.name for v in new]
        if old_names != new_names:
            differences.append(f"the {kind}s are {new_names} instead of {old_names}")
            continue
        for before, after in zip(old, new, strict=True):
            if None not in (before.type, after.type) and before.type != after.type:
                differences.append(
                    f"{kind} '{before.name}' is {describe(after)} instead of {describe(before)}"
                )
    return differences


def _change(before: ir.Value, after: ir.Value, is_input: bool) -> str | None:
    retyped = before.type is not None and before.type != after.type
    if retyped or (is_input and _dims(before) != _dims(after)):
        return f"is {describe(after)} instead of {describe(before)}"
    if is_input and before.is_initializer() != after.is_initializer():
        return "has lost its default" if before.is_initializer() else "has gained a default"
    return None


def _dims(value: ir.Value) -> list[int | str | None] | None:
    if (shape := value.meta.get(_DECLARED_SHAPE, value.shape)) is None:
        return None
    return [dim if isinstance(dim, int) else dim.value for dim in shape]
