"""Operators that make a tensor from attributes or from sizes."""

import math

import numpy as np
import onnx_ir as ir

from graphopt.files.tensors import LITERAL_TYPES
from graphopt.graph.shapes.arithmetic import at_least, maximum
from graphopt.graph.shapes.facts import (
    MAX_ELEMENTS,
    UNKNOWN,
    Facts,
    as_elements,
    is_small,
    of_constant,
    static,
)
from graphopt.graph.shapes.operators.call import Call, Underivable, known, rule


@rule("Constant")
def constant(call: Call) -> Facts:
    if "value" in call.attributes:
        return of_constant(call.attribute("value"))
    for name, dtype in LITERAL_TYPES.items():
        if name in call.attributes:
            return of_constant(ir.Tensor(np.array(call.attribute(name), dtype)))
    raise Underivable


@rule("Shape")
def shape(call: Call) -> Facts:
    dims = call.input(0).shape
    if dims is None:
        return call.result([None], dtype=ir.DataType.INT64)
    dims = dims[call.attribute("start") : call.attribute("end")]
    return call.result([len(dims)], as_elements(dims, [len(dims)]), ir.DataType.INT64)


@rule("Size")
def size(call: Call) -> Facts:
    dims = call.input(0).shape
    count = None if dims is None else math.prod(dims)
    return call.result([], as_elements([count], []), ir.DataType.INT64)


@rule("ConstantOfShape")
def constant_of_shape(call: Call) -> Facts:
    fill = of_constant(call.attribute("value")) if "value" in call.attributes else UNKNOWN
    dims = call.entries(0)
    constants = static(dims)
    elements = None
    if fill.elements is not None and constants is not None and is_small(constants):
        elements = np.full(constants, fill.elements.item(), dtype=object)
    return call.result(dims, elements, fill.dtype or ir.DataType.FLOAT)


@rule("Range")
def range_(call: Call) -> Facts:
    if any(call.input(index).elements is None for index in range(3)):
        raise Underivable
    start, limit, step = (known(call.entries(index)[0]) for index in range(3))
    if at_least(step, 1):
        length = maximum(limit - start + step - 1, 0) // step
    elif at_least(-step, 1):
        length = maximum(start - limit - step - 1, 0) // -step
    else:
        raise Underivable
    if isinstance(length, int) and length <= MAX_ELEMENTS:
        items = (start + index * step for index in range(length))
        return call.result([length], as_elements(items, [length]))
    return call.result([length])
