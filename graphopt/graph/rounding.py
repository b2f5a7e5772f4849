"""Where floats are rounded, how long the sums are, and where no rounding may change."""

import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from graphopt.files.walk import bodies
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import nested, reads
from graphopt.graph.operators import COMPARISONS, ELEMENTWISE, MOVES, REDUCTIONS
from graphopt.graph.shapes import Dim, Shapes

# Rounding grows with every few terms of a sum. Kernels add long ones in blocks, which slows that.
FEW_TERMS, BLOCK_OF_TERMS = 16, 256
_SHARE_OF_A_STEP = 1 / 16
_MAX_FOLLOWED = 32

_EXACT = frozenset(
    """Abs ArgMax ArgMin Cast CastLike Ceil Clip Compress Constant ConstantOfShape Dropout Floor
    GlobalMaxPool Hardmax IsInf IsNaN Max MaxPool Min Neg NonZero OneHot Pad ReduceMax ReduceMin
    Relu Round ScatterElements ScatterND Shape Sign Size ThresholdedRelu TopK Trilu Unique
    Where""".split()
).union(MOVES, COMPARISONS)
_OVER_POSITIONS = (
    "GlobalAveragePool",
    "GlobalLpPool",
    "GroupNormalization",
    "InstanceNormalization",
)
_ALONG_AN_AXIS = ("LogSoftmax", "LpNormalization", "Softmax")
_FROM_AN_AXIS_ON = ("LayerNormalization", "RMSNormalization")
_INTEGERS = frozenset(dtype for dtype in ir.DataType if dtype.is_integer())


def rounds(node: ir.Node) -> bool:
    """Whether `node` itself computes new numbers, and does not just move, pick or compare them."""
    return not bodies(node) and bool(node.domain or node.op_type not in _EXACT)


def summed_axes(node: ir.Node, shapes: Shapes) -> tuple[ir.Value, list[int]] | None:
    """An operand, and those of its axes whose elements go into one sum."""
    op_type = node.op_type
    position = int(op_type.endswith(("Conv", "ConvTranspose", "Attention")))
    operand = node.inputs[position] if position < len(node.inputs) else None
    if operand is None or not (shape := shapes.shape(operand)):
        return None
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        return None
    axes = _axes(node, shapes, list(range(len(shape))))
    return (operand, [axis % len(shape) for axis in axes]) if axes else None


def _axes(node: ir.Node, shapes: Shapes, every: list[int]) -> Sequence[int]:
    op_type, attributes = node.op_type, node.attributes
    if op_type in (*REDUCTIONS, "CumSum"):
        given = next(filter(None, node.inputs[1:]), None)
        listed = shapes.contents(given) if given else attributes.get_ints("axes")
        return [axis for axis in listed or () if isinstance(axis, int)] or every
    if op_type == "Einsum":
        operands, _, result = attributes.get_string("equation", "").replace(" ", "").partition("->")
        last = operands.partition(",")[0].rpartition(".")[2]
        return [at - len(last) for at, label in enumerate(last) if label not in result]
    if op_type in (*_ALONG_AN_AXIS, *_FROM_AN_AXIS_ON):
        trailing = every[attributes.get_int("axis", -1) :]
        return trailing[:1] if op_type in _ALONG_AN_AXIS else trailing
    if op_type == "ConvTranspose":
        return [0, *every[2:]]
    if op_type == "Gemm":
        return [0 if attributes.get_int("transA") else 1]
    if op_type.endswith("Conv"):
        return every[1:]
    if op_type in _OVER_POSITIONS:
        return every[2:]
    return [-1] if "MatMul" in op_type else every[-2:-1] if op_type.endswith("Attention") else []


def terms_in_sum(node: ir.Node, shapes: Shapes) -> Dim:
    """How many terms `node` adds up for one element of its output."""
    if not rounds(node):
        return 1
    if found := summed_axes(node, shapes):
        return math.prod((shapes.shape(found[0]) or ())[axis] for axis in found[1])
    window = node.attributes.get("kernel_shape")
    return math.prod(window.value) if window and window.value else len(node.inputs)


def rounding_of_a_sum(terms: int) -> float:
    """The square of the factor by which its error exceeds that of a few terms."""
    return max(min(terms, BLOCK_OF_TERMS) / FEW_TERMS, terms / BLOCK_OF_TERMS)


def rounding_growth(nodes: Iterable[ir.Node], shapes: Shapes) -> float:
    """By what factor rounding adds up along the longest path: errors add as their squares do."""
    reached: dict[ir.Value, float] = {}
    for node in nested(nodes):
        total = max((reached.get(value, 0.0) for value in reads(node)), default=0.0)
        if rounds(node):
            terms = terms_in_sum(node, shapes)
            total += _SHARE_OF_A_STEP + (rounding_of_a_sum(terms) if isinstance(terms, int) else 0)
        reached.update(dict.fromkeys(node.outputs, total))
    return math.sqrt(max(1.0, *reached.values(), 1.0))


def feeds_a_step(value: ir.Value) -> bool:
    """Whether elementwise arithmetic takes `value` to where its last bit can count for one."""
    values = [value]
    for current in values:  # grows as it is read
        for node, position in current.uses():
            if node.graph is None or node.domain:
                continue
            if _is_step(node, position):
                return True
            passes_on = node.op_type in MOVES or node.op_type in ELEMENTWISE
            if passes_on and node.op_type not in COMPARISONS and len(values) < _MAX_FOLLOWED:
                values.extend(output for output in node.outputs if output not in values)
    return False


def _is_step(node: ir.Node, position: int) -> bool:
    if node.op_type == "Cast":
        return node.attributes["to"].value in _INTEGERS
    if node.op_type == "CastLike":
        like = constant_tensor(node.inputs[1])
        return like is not None and like.dtype in _INTEGERS
    sets_a_size = node.op_type in ("Resize", "Upsample") and position > 0
    return sets_a_size or node.op_type in ("Ceil", "Floor", "Range", "Round")
