"""The operands whose contents decide a size, or which nodes run."""

from collections.abc import Sequence

import onnx_ir as ir

from graphopt.files.walk import bodies

_ALL = ("ConstantOfShape", "If", "NonMaxSuppression", "NonZero", "Range", "Unique")
_ALL_BUT_THE_FIRST = ("Resize", "Slice", "Upsample")
_THE_SECOND = ("Compress", "Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK")
_POSITIONS = {
    **dict.fromkeys(_ALL, slice(None)),
    **dict.fromkeys(_ALL_BUT_THE_FIRST, slice(1, None)),
    **dict.fromkeys(_THE_SECOND, slice(1, 2)),
}


def size_operands(node: ir.Node) -> Sequence[ir.Value | None]:
    """Of a standard node."""
    if node.op_type == "Loop":
        return [*node.inputs[:2], *(body.outputs[0] for body in bodies(node))]
    return node.inputs[_POSITIONS[node.op_type]] if node.op_type in _POSITIONS else ()
