"""Tensors of the types that NumPy lacks: bfloat16, float8, int4 and their kin.

They are held as `ml_dtypes` arrays. ONNX Runtime takes and gives them only as raw memory.
"""

import ctypes
import re
from typing import Any

import numpy as np

from graphopt.base.types import Array
from graphopt.ort.arrays import is_narrow

_NARROW_TYPE = re.compile(r"tensor\((bfloat16|float[468]e\w+|u?int[24])\)")


def is_needed(session: Any) -> bool:
    ports = (*session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs())
    return any(_NARROW_TYPE.fullmatch(port.type) for port in ports)


def run(ort: Any, session: Any, feeds: dict[str, Any]) -> list[Any]:
    """Like `session.run`, for values of any type."""
    given = {name: _fed(ort, item) if is_narrow(item) else item for name, item in feeds.items()}
    outputs = session.get_outputs()
    narrow = [output.name for output in outputs if _NARROW_TYPE.fullmatch(output.type)]
    if not narrow:
        return list(session.run(None, given))
    wrapped = {
        name: ort.OrtValue.ortvalue_from_numpy(item) if isinstance(item, np.ndarray) else item
        for name, item in given.items()
    }
    found = dict(
        zip(narrow, map(_fetched, session.run_with_ort_values(narrow, wrapped)), strict=True)
    )
    if others := [output.name for output in outputs if output.name not in found]:
        found.update(zip(others, session.run(others, given), strict=True))
    return [found[output.name] for output in outputs]


def _fed(ort: Any, array: Array) -> Any:
    import onnx_ir as ir

    tensor = ir.Tensor(array)
    if tensor.dtype.bitwidth >= 8:
        bits = np.asarray(array, order="C").view(f"u{array.itemsize}")
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(tensor.dtype))
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, int(tensor.dtype))
    ctypes.memmove(value.data_ptr(), tensor.tobytes(), tensor.nbytes)
    return value


def _fetched(value: Any) -> Array:
    import onnx

    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return onnx.numpy_helper.to_array(tensor)
