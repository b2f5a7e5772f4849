"""What a model declares about its inputs and outputs."""

from collections.abc import Sequence

import onnx_ir as ir


def required_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that have no default."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def is_fixed(dim: int | ir.SymbolicDim) -> bool:
    """Some exporters write an unknown size as -1."""
    return isinstance(dim, int) and dim >= 0


def describe(value: ir.Value) -> str:
    """A value's declared type, such as `float32[batch,3]`."""
    if not isinstance(value.type, ir.TensorType):
        return str(value.type)
    name = "string" if value.dtype == ir.DataType.STRING else value.type.dtype.numpy().name
    if value.shape is None:
        return f"{name}[...]"
    sizes = (str(dim) if is_fixed(dim) else name_of(dim) or "?" for dim in value.shape)
    return f"{name}[{','.join(sizes)}]"


def fits(value: ir.Value, sizes: Sequence[int]) -> bool:
    """Whether `sizes` has the declared rank and fixed sizes of `value`."""
    if value.shape is None:
        return True
    return len(value.shape) == len(sizes) and all(
        dim == size for dim, size in zip(value.shape, sizes, strict=True) if is_fixed(dim)
    )


def name_of(dim: int | ir.SymbolicDim) -> str | None:
    return None if isinstance(dim, int) else dim.value
