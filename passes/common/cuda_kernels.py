"""The kernels of ONNX Runtime's CUDA provider, as its own registry lists them."""

from collections import defaultdict
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import onnx

from graphopt import Builder, DataType, Node

from .naming import operator_of

_OPEN_END = 99


class Kernel(NamedTuple):
    """`types` holds the element types that each of the schema's type variables may have."""

    first: int
    last: int
    types: dict[str, frozenset[str]]


@cache
def kernels() -> dict[str, list[Kernel]]:
    table = defaultdict(list)
    for line in (files(__package__) / "cuda_kernels.txt").read_text("utf-8").splitlines()[1:]:
        operator, opsets, *variables = line.split()
        first, last = map(int, opsets.split("-"))
        pairs = (variable.split("=") for variable in variables)
        types = {name: frozenset(names.split(",")) for name, names in pairs}
        table[operator].append(Kernel(first, last, types))
    return dict(table)


def last_opsets() -> dict[str, int]:
    """The operators that lose their kernel in a newer opset, each with the last that has one."""
    ends = {operator: max(kernel.last for kernel in found) for operator, found in kernels().items()}
    newest = onnx.defs.onnx_opset_version()
    is_alive = {name for name in ends if onnx.defs.has(name, newest)}
    return {
        name: last
        for name, last in ends.items()
        if last < _OPEN_END and name in is_alive and not onnx.defs.get_schema(name).deprecated
    }


def missing_kernel(rw: Builder, node: Node, as_half: bool = False) -> str | None:
    """Why the device cannot run `node`, or with `as_half` its float16 form. A target's limit."""
    opset = 1 if node.domain else rw.opset
    found = [k for k in kernels().get(operator_of(node), ()) if k.first <= opset <= k.last]
    if not found:
        return f"CUDA has no {node.op_type}" + ("" if node.domain else f" at opset {opset}")
    bound = {
        variable: "float16" if as_half and dtype == DataType.FLOAT else dtype.name.lower()
        for variable, dtype in _bound_types(rw, node).items()
    }
    for kernel in found:
        if all(name in kernel.types.get(variable, {name}) for variable, name in bound.items()):
            return None
    return f"CUDA has no {node.op_type} for {', '.join(sorted(set(bound.values())))}"


def _bound_types(rw: Builder, node: Node) -> dict[str, DataType]:
    if onnx.defs.has(node.op_type, rw.opset, node.domain):
        schema = onnx.defs.get_schema(node.op_type, rw.opset, node.domain)
        formals = [*zip(schema.inputs, node.inputs, strict=False)]
        formals += zip(schema.outputs, node.outputs, strict=False)
        values = {formal.type_str: value for formal, value in reversed(formals) if value}
    else:
        values = {"T": node.outputs[0]}
    return {name: dtype for name, value in values.items() if (dtype := rw.shapes.dtype(value))}
