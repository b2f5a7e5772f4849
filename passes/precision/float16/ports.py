"""Which operands and results of a node change type when it computes in float16."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx

from graphopt import DataType, Node, Rewriter, Value
from graphopt.toolkit import ORT_DOMAIN

# ONNX Runtime's own operators, each with the operands that stay float32.
_CONTRIB = {
    **dict.fromkeys(
        """Attention BiasGelu BiasSplitGelu FastGelu FusedMatMul GatherBlockQuantized Gelu
        MatMulNBits MultiHeadAttention NhwcConv QuickGelu SkipLayerNormalization
        SkipSimplifiedLayerNormalization""".split(),
        (),
    ),
    "GroupNorm": (1, 2),
    "SkipGroupNorm": (1, 2),
}
# Their floats are settings, random draws or parts of containers, or decide the result's size.
_LEFT_ALONE = """Bernoulli CastLike Constant Dropout EyeLike NonZero QuantizeLinear Range
    Unique""".split()
_LEFT_IF_NAMED = ("Random", "Sequence", "Optional", "Multinomial", "Window", "MelWeight")
_COORDINATES = {"Resize": 1, "RoiAlign": 1, "GridSample": 1}


class Ports(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def of(self, node: Node) -> tuple[list[Value], list[Value]]:
        inputs = [value for at in self.inputs if (value := node.inputs[at])]
        return inputs, [node.outputs[at] for at in self.outputs]


def ports_of(rw: Rewriter, node: Node) -> Ports | None:
    """None unless `node` has float32 ports that can be float16."""

    def singles(values: Sequence[Value | None]) -> list[int]:
        return [at for at, v in enumerate(values) if v and rw.shapes.dtype(v) == DataType.FLOAT]

    inputs, outputs = singles(node.inputs), singles(node.outputs)
    if any(v and v.name and not rw.shapes.dtype(v) for v in (*node.inputs, *node.outputs)):
        return None
    if node.domain == ORT_DOMAIN and node.op_type in _CONTRIB:
        inputs = [at for at in inputs if at not in _CONTRIB[node.op_type]]
        outputs = [at for at in outputs if node.outputs[at].name]
    elif _is_convertible(rw, node):
        schema = onnx.defs.get_schema(node.op_type, rw.opset)
        able = {
            each.type_param_str
            for each in schema.type_constraints
            if "tensor(float16)" in each.allowed_type_strs
        }
        if (at := _COORDINATES.get(node.op_type)) is not None:
            able.discard(schema.inputs[at].type_str)
        inputs, outputs = (
            [at for at in found if formals[min(at, len(formals) - 1)].type_str in able]
            for found, formals in ((inputs, schema.inputs), (outputs, schema.outputs))
        )
    else:
        return None
    return Ports(tuple(inputs), tuple(outputs)) if inputs or outputs else None


def _is_convertible(rw: Rewriter, node: Node) -> bool:
    if node.domain or not onnx.defs.has(node.op_type, rw.opset) or node.op_type in _LEFT_ALONE:
        return False
    has_body = any(attribute.type.name == "GRAPH" for attribute in node.attributes.values())
    is_typed = any(name in node.attributes for name in ("output_dtype", "softmax_precision"))
    return not (has_body or is_typed or any(word in node.op_type for word in _LEFT_IF_NAMED))
