"""The IR version and the imports of a model: the lowest that its contents need."""

import onnx
import onnx_ir as ir

from graphopt.files import walk
from graphopt.files.tensors import SparseTensor
from graphopt.graph.quantization_notes import has_note
from graphopt.graph.schemas import signature

_LOWEST_IR_VERSION = 4  # Before it, every weight is an input too.
# The last element type that each IR version added.
_LAST_TYPES = {
    _LOWEST_IR_VERSION: ir.DataType.BFLOAT16,
    9: ir.DataType.FLOAT8E5M2FNUZ,
    10: ir.DataType.INT4,
    11: ir.DataType.FLOAT4E2M1,
    12: ir.DataType.FLOAT8E8M0,
    13: ir.DataType.INT2,
}


def minimize_header(model: ir.Model) -> None:
    """Old runtimes refuse a newer IR version or import, even where nothing uses it.

    The standard opset is the user's choice, and stays.
    """
    nodes, values = walk.all_nodes(model), walk.all_values(model)
    for domain, version in list(model.opset_imports.items()):
        used = [signature(n.op_type, domain, version) for n in nodes if n.domain == domain]
        if domain and not used and len(model.opset_imports) > 1:
            del model.opset_imports[domain]
        elif domain and used and all(used):
            model.opset_imports[domain] = max(formal.since for formal in used if formal)
    imports = [onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()]
    functions = model.functions.values()
    features = {
        5: any(map(has_note, values)),
        6: any(isinstance(value.const_value, SparseTensor) for value in values),
        8: functions or any(map(_is_optional_or_sparse, values)),
        9: any(each.value is not None for f in functions for each in f.attributes.values()),
        10: any(node.overload for node in nodes) or any(each.overload for each in functions),
        11: model.device_configurations,
    }
    newest_type = max((value.dtype or 0 for value in values), default=0)
    model.ir_version = max(
        onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True),
        next((v for v, last in _LAST_TYPES.items() if newest_type <= last), onnx.IR_VERSION),
        *(version for version, is_used in features.items() if is_used),
    )


def _is_optional_or_sparse(value: ir.Value) -> bool:
    return isinstance(value.type, ir.OptionalType | ir.SparseTensorType)
