"""Where floats are rounded, how long the sums are, and where no rounding may change."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from graphopt.files.walk import bodies
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import nested, reads, reads_shape_only, upstream
from graphopt.graph.operators import COMPARISONS, MOVES, REDUCTIONS
from graphopt.graph.shapes import Dim, Shapes
from graphopt.graph.size_operands import size_operands

# Rounding grows with every few terms of a sum. Kernels add long ones in blocks, which slows that.
FEW_TERMS, BLOCK_OF_TERMS = 16, 256
_SHARE_OF_A_STEP = 1 / 16
_STEP_SOURCES = "graphopt.step_sources"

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
_DECISIONS = (*COMPARISONS, "ArgMax", "ArgMin")
_LONG_SUMS = ("Attention", "Conv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN")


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
    """Whether the last bit of `value` can decide a whole number or a size."""
    if not isinstance(graph := value.graph, ir.Graph):
        return False
    if _STEP_SOURCES not in graph.meta:
        StepSources([graph], {})
    return value in graph.meta[_STEP_SOURCES]


class StepSources:
    """The values whose last bit can count for one: at a Floor or its kin, or by way of a size.

    They are traced back through bodies and functions, and through all operators but large
    products, which round in their own way in each kernel. A comparison lets the trace pass only
    ahead of a size. The graphs keep this object for `feeds_a_step`.
    """

    def __init__(
        self, graphs: Sequence[ir.Graph], functions: Mapping[ir.OperatorIdentifier, ir.Function]
    ) -> None:
        self._functions = functions
        self._sets_a_size: dict[ir.Value, bool] = {}
        self._nodes: set[ir.Node] = set()
        # For the inputs of bodies and functions, and the outputs of the nodes that run them.
        self._passed: dict[ir.Value, list[ir.Value | None]] = defaultdict(list)
        for graph in graphs:
            graph.meta[_STEP_SOURCES] = self
        self._add(node for graph in graphs for node in graph)

    def __contains__(self, value: ir.Value) -> bool:
        return value in self._sets_a_size

    def replacing(self, old: ir.Value, new: ir.Value) -> None:
        self._add(upstream([new], lambda value: value.producer() not in self._nodes)[0])
        if constant_tensor(new) is None:
            self._link(old, new)

    def _add(self, nodes: Iterable[ir.Node]) -> None:
        for node in nested(nodes):
            self._nodes.add(node)
            for body in bodies(node):
                body.meta[_STEP_SOURCES] = self
            for value, source in self._crossings(node):
                self._link(value, source)
            if not node.domain:
                self._trace(node.inputs[:1] if _is_step(node) else (), sets_a_size=False)
                self._trace(size_operands(node), sets_a_size=True)

    def _link(self, value: ir.Value, source: ir.Value | None) -> None:
        self._passed[value].append(source)
        if value in self:
            self._trace([source], self._sets_a_size[value])

    def _crossings(self, node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value | None]]:
        """Each value that `node` hands into or out of a graph, with where it comes from."""
        function = self._functions.get(node.op_identifier())
        for body in bodies(node) if function is None else [function.graph]:
            is_loop = function is None and node.op_type == "Loop"
            yield from zip(body.inputs, node.inputs, strict=False)
            yield from zip(node.outputs, list(body.outputs)[is_loop:], strict=False)
            if function is None and node.op_type in ("Loop", "Scan"):
                yield from zip(list(body.inputs)[is_loop:], body.outputs, strict=False)
                yield from zip(node.outputs, node.inputs[2 * is_loop :], strict=False)

    def _trace(self, values: Iterable[ir.Value | None], sets_a_size: bool) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            if value is None or self._sets_a_size.get(value) in (True, sets_a_size):
                continue
            self._sets_a_size[value] = sets_a_size
            pending += self._passed.get(value, ())
            node = value.producer()
            if node and not bodies(node) and node.op_identifier() not in self._functions:
                pending += _traced_operands(node, sets_a_size)


def _traced_operands(node: ir.Node, sets_a_size: bool) -> Sequence[ir.Value | None]:
    if reads_shape_only(node) or (node.op_type in _DECISIONS and not sets_a_size):
        return ()
    if any(name in node.op_type for name in _LONG_SUMS):
        weights = (constant_tensor(value) for value in node.inputs[:2])
        is_small = any(weight is not None and weight.size <= FEW_TERMS for weight in weights)
        return node.inputs if is_small else ()
    return node.inputs[:1] if node.op_type == "CastLike" else node.inputs


def _is_step(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        to = node.attributes.get("to")
        return to is not None and (to.is_ref() or to.value in _INTEGERS)
    if node.op_type == "CastLike" and (like := node.inputs[1]):
        tensor = constant_tensor(like)
        return (like.dtype if tensor is None else tensor.dtype) in (None, *_INTEGERS)
    return node.op_type in ("Ceil", "Floor", "Mod", "OneHot", "Round")
