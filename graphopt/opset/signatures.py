"""The differences between two versions of an operator that their schemas show."""

from typing import Any

import onnx
import onnx_ir as ir

from graphopt.files.skeleton import to_skeleton
from graphopt.graph.builder import Builder
from graphopt.graph.decline import Decline
from graphopt.graph.schemas import Signature, signature
from graphopt.opset.step import Outputs, known

# They matter only for types that came with them, which are refused on their own account.
_FOR_NEWER_TYPES = ("round_mode", "saturate", "stash_type")


def with_older_signature(rw: Builder, node: ir.Node) -> Outputs:
    """Inputs become the attributes that they were, and what is new must be at its default."""
    opset = rw.model.opset_imports[node.domain]
    old, new = (signature(node.op_type, node.domain, each) for each in (opset, opset + 1))
    if old is None or new is None:
        raise Decline(f"the operator does not exist before opset {opset + 1}")
    changes: dict[str, Any] = {}
    for name in [name for name in node.attributes if name not in old.attribute_types]:
        setting = rw.attribute(node, name)
        is_idle = name in _FOR_NEWER_TYPES or (name == "dilations" and set(setting) == {1})
        if not is_idle and setting != new.defaults.get(name):
            raise Decline(f"{node.op_type} has no attribute '{name}' before opset {opset + 1}")
        changes[name] = None
    added = list(zip(new.inputs, node.inputs, strict=False))[len(old.inputs) :]
    for name, value in added:
        if value is not None:
            changes[name] = _as_attribute(rw, value, name, old)
    if len(new.output_types) > len(old.output_types) < len(node.outputs):
        raise Decline(f"{node.op_type} has fewer outputs before opset {opset + 1}")
    if not (changes or added):
        return None
    return rw.copy(node, *node.inputs[: len(old.inputs)], *[None] * len(added), **changes).outputs


def _as_attribute(rw: Builder, value: ir.Value, name: str, old: Signature) -> Any:
    if name not in old.attribute_types:
        raise Decline(f"it has no input '{name}' there")
    if (array := known(rw, value)) is None:
        raise Decline(f"its input '{name}' is not a constant")
    if old.attribute_types[name] == onnx.defs.OpSchema.AttrType.INTS:
        return array.ravel().tolist() or None
    return array.item()


def require_types(before: int, rw: Builder, node: ir.Node) -> None:
    """Decline a node whose types were allowed in the opset `before`, and are not in this one."""
    opset = rw.model.opset_imports.get(node.domain, 1)
    now, was = (signature(node.op_type, node.domain, each) for each in (opset, before))
    if now is None or was is None or (opset > before and now.takes_all_types_of(was)):
        return
    ports = [*zip(now.input_types, node.inputs, strict=False)]
    ports += zip(now.output_types, node.outputs, strict=False)
    chosen: dict[str, ir.DataType] = {}
    for variable, value in ports:
        if value is None or (dtype := rw.shapes.dtype(value)) is None:
            continue
        if f"tensor({dtype.name.lower()})" not in now.allowed_types.get(variable, [variable]):
            raise Decline(f"{node.op_type} takes no {dtype.name.lower()} at opset {opset}")
        if chosen.setdefault(variable, dtype) != dtype and not now.is_heterogeneous:
            raise Decline(f"{node.op_type} takes no mixed types at opset {opset}")


def type_error(model: ir.Model) -> str | None:
    """onnx's own complaint about types and shapes, which covers sequences and optionals too."""
    try:
        onnx.shape_inference.infer_shapes(
            to_skeleton(model).proto, check_type=True, strict_mode=True
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        return " ".join(str(error).split())
    return None
