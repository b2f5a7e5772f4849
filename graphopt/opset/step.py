"""What a step is, and the little that steps share.

A step answers with what replaces the node's outputs, or with None if the node can stay, or raises
`Decline`. A mapping replaces other values, and leaves the node. A step drafts in the newer of its
two opsets. After a step down, `signatures.py` deals with the differences that the schemas show.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.graph.builder import Builder

Outputs = Sequence[ir.Value | None] | Mapping[ir.Value, ir.Value] | None
Step = Callable[[Builder, ir.Node], Outputs]


def known(rw: Builder, value: ir.Value) -> Array | None:
    """The data of a constant, or the flat integers that follow from constants and fixed sizes."""
    if (array := rw.constant(value)) is not None:
        return array
    contents = rw.shapes.contents(value)
    is_fixed = contents is not None and all(isinstance(item, int) for item in contents)
    return np.array(contents, np.int64) if is_fixed else None


def length(rw: Builder, x: ir.Value, axis: int) -> ir.Value:
    """The size of an axis, as a scalar."""
    return rw.op.Gather(rw.op.Shape(x), axis)


def cast(rw: Builder, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    return x if rw.shapes.dtype(x) == dtype else rw.op.Cast(x, to=dtype)
