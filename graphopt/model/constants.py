"""Which values are constants."""

import numpy as np
import onnx_ir as ir

_LITERAL_TYPES = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}


def constant_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor behind `value`, or None if it is computed or the caller can override it."""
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
        if name in _LITERAL_TYPES:
            return ir.Tensor(np.array(attribute.value, _LITERAL_TYPES[name]))
    return None
