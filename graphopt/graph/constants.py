"""Which values are constants."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from graphopt.files.tensors import LITERAL_TYPES, FileTensor

FINGERPRINT_BYTES, _WIDEST_ELEMENT = 512, 16
_FINGERPRINT_KEY = "graphopt.fingerprint"


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor behind `value`, or None if it is computed or the caller can override it."""
    if value is None:
        return None
    node = value.producer()
    if node is None:
        return None if value.is_graph_input() else value.const_value
    if node.op_type != "Constant" or node.domain:
        return None
    for name, attribute in node.attributes.items():
        if attribute.is_ref():
            return None
        if name == "value":
            return attribute.as_tensor()
        if name in LITERAL_TYPES:
            return ir.Tensor(np.array(attribute.value, LITERAL_TYPES[name]))
    return None


def fingerprint(value: ir.Value) -> Hashable:
    """The type, the shape and some bytes from the middle of a constant."""
    if _FINGERPRINT_KEY not in value.meta and (tensor := constant_tensor(value)) is not None:
        value.meta[_FINGERPRINT_KEY] = tensor.dtype, tensor.shape.numpy(), middle_bytes(tensor)
    found: Hashable = value.meta.get(_FINGERPRINT_KEY, value)
    return found


def middle_bytes(tensor: ir.TensorProtocol) -> bytes:
    """Enough to tell most tensors apart, without reading all of one."""
    if tensor.dtype.is_string():
        return b""
    count = min(tensor.nbytes, FINGERPRINT_BYTES)
    start = (tensor.nbytes - count) // (2 * _WIDEST_ELEMENT) * _WIDEST_ELEMENT
    if isinstance(tensor, FileTensor):
        return np.fromfile(tensor.path, np.uint8, count, offset=tensor.offset + start).tobytes()
    if tensor.nbytes == count or tensor.dtype.bitwidth < 8:
        return tensor.tobytes()[start : start + count]
    array = tensor.numpy()
    return array.flat[start // array.itemsize : (start + count) // array.itemsize].tobytes()
