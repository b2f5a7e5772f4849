"""Two ways to write a side so that it shows what a CPU's run hides: float16, and rounding."""

from collections.abc import Collection, Sequence
from functools import cache, partial

import numpy as np
import onnx
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.check.claim import Side, tensor_type
from graphopt.check.compare.tolerance import huge
from graphopt.check.definitions import Decomposition
from graphopt.check.execute.context import Context
from graphopt.check.execute.jobs import NOISE_SEED, SLACK
from graphopt.check.execute.writer import Writer
from graphopt.files.walk import bodies
from graphopt.graph.builder import Builder
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import is_random, nested
from graphopt.graph.operators import ELEMENTWISE, FLOATS, MOVES
from graphopt.graph.rounding import (
    BLOCK_OF_TERMS,
    FEW_TERMS,
    feeds_a_step,
    rounding_of_a_sum,
    rounds,
    summed_axes,
    terms_in_sum,
)
from graphopt.graph.shapes import Shapes
from graphopt.ort.arrays import INLINE_BYTES

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_NOISE_ULPS = {_HALF: 1, _SINGLE: 2, ir.DataType.DOUBLE: 2}
_TINY, _TURNS, _GOLDEN_RATIO = np.float32(1e-37), 1e4, 0.618034
_GAIN_OF_LOST_BITS = np.float32(300)
# Their types are in their attributes or their other operands, or they only hand values on.
_NOT_WIDENED = frozenset(
    """BitCast Cast CastLike Constant ConstantOfShape DequantizeLinear EyeLike QuantizeLinear Shape
    Size""".split()
).union(MOVES)
# All but their first operand are settings.
_WITH_SETTINGS = frozenset({"DequantizeLinear", "Pow", "QuantizeLinear", "Resize", "Upsample"})
# They compare their operands as they are, and so add no rounding that could flip a decision.
_DECIDING = frozenset(
    """Binarizer Imputer LabelEncoder NonMaxSuppression OneHotEncoder Shrink TreeEnsemble
    TreeEnsembleClassifier TreeEnsembleRegressor""".split()
)
# Their weights come from coordinates, which are rounded too.
_INTERPOLATING, _ULPS_OF_A_COORDINATE = frozenset({"GridSample", "Resize", "Upsample"}), 4
# Their kernels are exact to an ulp of 1, or of their input, however small the result.
_GATES = frozenset({"Celu", "Elu", "Selu", "Sigmoid", "Softplus"})
_GATED = frozenset({"BiasGelu", "FastGelu", "Gelu", "Mish", "QuickGelu", "Swish"})


def computes_in_half(side: Side) -> bool:
    results = (value for node in nested(side.nodes) if rounds(node) for value in node.outputs)
    return any(side.shapes.dtype(value) is _HALF for value in results)


def holds_half(side: Side) -> bool:
    """Also where a value only passes through float16, which the CPU would skip."""
    nodes = nested([*side.nodes, *(node for body in side.bodies.values() for node in body)])
    return any(side.shapes.dtype(value) is _HALF for node in nodes for value in node.outputs)


class Float16Emulation(Writer):
    """Rounds each float16 result, where the CPU would run whole chains of nodes in float32."""

    def decomposition(self, node: ir.Node) -> Decomposition | None:
        is_call = node.op_identifier() in self.side.model.functions
        return super().decomposition(node) or (_inlined if is_call else None)

    def compute(self, graph: onnx.GraphProto, node: ir.Node, inputs: list[str]) -> list[str]:
        if not self._is_widened(node):
            return self.compute_wide(graph, node, inputs)
        pairs = zip(node.inputs, inputs, strict=True)
        inputs = [self.widened(graph, name) if self.is_half(v) else name for v, name in pairs]
        results = zip(node.outputs, self.compute_wide(graph, node, inputs), strict=True)
        return [self.narrowed(graph, n) if n and self.is_half(v) else n for v, n in results]

    def compute_wide(self, graph: onnx.GraphProto, node: ir.Node, inputs: list[str]) -> list[str]:
        return super().compute(graph, node, inputs)

    def widened(self, graph: onnx.GraphProto, name: str) -> str:
        return self.emit(graph, "Cast", name, to=int(_SINGLE))

    def narrowed(self, graph: onnx.GraphProto, name: str) -> str:
        return self.emit(graph, "Cast", name, to=int(_HALF))

    def is_half(self, value: ir.Value | None) -> bool:
        return value is not None and self.side.shapes.dtype(value) is _HALF

    def _is_widened(self, node: ir.Node) -> bool:
        if node.op_type in _NOT_WIDENED or "Sequence" in node.op_type or "Optional" in node.op_type:
            return False
        is_typed = all(self.side.shapes.dtype(value) for value in node.outputs if value.name != "")
        return (
            is_typed
            and any(map(self.is_half, node.inputs))
            and not (bodies(node) or is_random(node))
        )


class Perturbed(Float16Emulation):
    """Moves the operands and results of each node that rounds by a few ulps, anew in each run.

    Nodes in `exact` are left alone. The operands of elementwise nodes bring no error of their own,
    so they move only while the input `SLACK` is true. float16 does not overflow here.
    """

    def __init__(
        self, side: Side, context: Context, exact: Collection[ir.Node], *, defined: bool
    ) -> None:
        super().__init__(side, context, defined=defined)
        self._exact, self._is_within_exact = exact, False
        self._wide: dict[str, str] = {}
        self._perturbed: set[str] = set()
        self._numbers: dict[object, str] = {}
        self.proto.graph.input.add(name=SLACK, type=tensor_type(ir.DataType.BOOL))
        self.proto.graph.input.add(name=NOISE_SEED, type=tensor_type(_SINGLE))

    def decompose(
        self, graph: onnx.GraphProto, node: ir.Node, decomposition: Decomposition
    ) -> list[str]:
        outer, self._is_within_exact = self._is_within_exact, self._is_exact(node)
        results = super().decompose(graph, node, decomposition)
        self._is_within_exact = outer
        return results

    def widened(self, graph: onnx.GraphProto, name: str) -> str:
        return self._wide.get(name) or super().widened(graph, name)

    def narrowed(self, graph: onnx.GraphProto, name: str) -> str:
        self._wide[narrow := super().narrowed(graph, name)] = name
        return narrow

    def compute_wide(self, graph: onnx.GraphProto, node: ir.Node, inputs: list[str]) -> list[str]:
        is_narrow = any(map(self.is_half, (*node.inputs, *node.outputs)))
        is_exact = self._is_exact(node) or not is_noisy(node) or _scales_exactly(node)
        if is_exact or (is_narrow and not self._is_widened(node)):
            return super().compute_wide(graph, node, inputs)
        growth = self._growth(graph, node, inputs)
        operands = list(inputs)
        moved = 0 if node.op_type in _DECIDING else 1 if node.op_type in _WITH_SETTINGS else None
        for at, value in enumerate(node.inputs[:moved]):
            tensor = _weight_behind(value)
            is_weight = tensor and tensor.nbytes > INLINE_BYTES and node.op_type not in ELEMENTWISE
            if value and not is_weight and (growth or inputs[at] not in self._perturbed):
                gain = SLACK if node.op_type in ELEMENTWISE else growth
                operands[at] = self._perturb(graph, value, inputs[at], gain)
        results = zip(node.outputs, super().compute_wide(graph, node, operands), strict=True)
        size = inputs[0] if node.op_type in _GATED else "1" if node.op_type in _GATES else None
        return [name and self._perturb(graph, value, name, growth, size) for value, name in results]

    def _is_exact(self, node: ir.Node) -> bool:
        return self._is_within_exact or node in self._exact

    def _perturb(
        self, graph: onnx.GraphProto, value: ir.Value, name: str, gain: str, size: str | None = None
    ) -> str:
        """`name` plus noise in proportion to `size`, which is by default its own."""
        if (dtype := self.side.shapes.dtype(value)) not in FLOATS or dtype is None:
            return name
        emit = partial(self.emit, graph)
        wide = _SINGLE if dtype is _HALF else dtype
        width, one, limit = map(self._number, _settings(dtype, wide))
        if gain and (gain == SLACK or dtype is not _HALF):
            width = emit("Mul", width, emit("Cast", gain, to=int(wide)))
        magnitude = emit("Abs", name)
        if self.side.model.opset_imports.get("", 13) >= 9:
            # A mask's values stay, so that a row that is wholly masked stays level.
            is_ordinary = emit("Less", magnitude, limit)
            width = emit("Mul", width, emit("Cast", is_ordinary, to=int(wide)))
            magnitude = emit("Min", magnitude, limit)
        noise = emit("Mul", self._scatter(graph, magnitude, wide, _are_scores(value)), width)
        if size is None:  # A product keeps the sign of a zero.
            perturbed = emit("Mul", name, emit("Add", noise, one))
        else:
            noise = noise if size == "1" else emit("Mul", noise, size)
            perturbed = emit("Add", name, noise)
        self._perturbed.add(perturbed)
        return perturbed

    def _scatter(
        self, graph: onnx.GraphProto, magnitude: str, dtype: ir.DataType, by_every_bit: bool
    ) -> str:
        """A number within a half of 0 for each element. As with rounding, equals get the same.

        So do neighbours, which a logarithm cannot tell apart, unless it is `by_every_bit`.
        """
        emit = partial(self.emit, graph)
        is_double = dtype is not _SINGLE
        single = emit("Cast", magnitude, to=int(_SINGLE)) if is_double else magnitude
        digits = emit("Log", positive := emit("Add", single, self._number(_TINY)))
        if by_every_bit:
            one, gain = map(self._number, (np.float32(1), _GAIN_OF_LOST_BITS))
            lost = emit("Sub", emit("Div", positive, emit("Exp", digits)), one)
            digits = emit("Add", digits, emit("Mul", lost, gain))
        speed = self._number(np.float32(_TURNS * (1 + len(self._perturbed) * _GOLDEN_RATIO % 1)))
        turns = emit("Mul", digits, emit("Mul", NOISE_SEED, speed))
        turns = emit("Add", turns, NOISE_SEED)
        nearest = emit("Floor", emit("Add", turns, self._number(np.float32(0.5))))
        scatter = emit("Sub", turns, nearest)
        return emit("Cast", scatter, to=int(dtype)) if is_double else scatter

    def _growth(self, graph: onnx.GraphProto, node: ir.Node, inputs: Sequence[str]) -> str:
        """The root of `rounding_of_a_sum` for this node, if that may be more than 1."""
        if node.op_type in _INTERPOLATING:
            return self._number(np.float32(_ULPS_OF_A_COORDINATE))
        terms, summed = terms_in_sum(node, self.side.shapes), summed_axes(node, self.side.shapes)
        if isinstance(terms, int) or summed is None:
            square = rounding_of_a_sum(terms) if isinstance(terms, int) else 0
            return self._number(np.float32(square**0.5)) if square > 1 else ""
        emit = partial(self.emit, graph)
        shape, count = emit("Shape", inputs[node.inputs.index(summed[0])]), ""
        for axis in summed[1]:
            length = emit("Gather", shape, self._number(np.int64(axis)))
            count = emit("Mul", count, length) if count else length
        count = emit("Cast", count, to=int(_SINGLE))
        one, few, block = (self._number(np.float32(n)) for n in (1, FEW_TERMS, BLOCK_OF_TERMS))
        short = emit("Div", emit("Min", count, block), few)
        long = emit("Div", count, block)
        return emit("Sqrt", emit("Max", one, short, long))

    def _number(self, number: np.generic | np.ndarray) -> str:
        if (key := (number.dtype, number.tobytes())) not in self._numbers:
            self._numbers[key] = self.read(ir.Value(const_value=ir.Tensor(np.asarray(number))))
        return self._numbers[key]


@cache
def _settings(dtype: ir.DataType, wide: ir.DataType) -> tuple[Array, ...]:
    """The width of the noise, 1, and the magnitude from which there is none."""
    reach = _NOISE_ULPS[dtype] * float(np.finfo(dtype.numpy()).eps)
    return tuple(np.array(n, wide.numpy()) for n in (2 * reach, 1, huge(dtype.numpy())))


def is_noisy(node: ir.Node) -> bool:
    """Whether a rewrite may round `node` otherwise: not so, where the last bit decides a step."""
    return rounds(node) and not (node.op_type in ELEMENTWISE and feeds_a_step(node.outputs[0]))


def _weight_behind(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Exporters often leave the Transpose of a weight in the graph."""
    node = value.producer() if value else None
    return constant_tensor(node.inputs[0] if node and node.op_type == "Transpose" else value)


def _are_scores(value: ir.Value) -> bool:
    """Products of two activations. They can be huge, and yet compete by their last bits."""
    node = value.producer()
    if node is None or node.op_type not in ("Einsum", "MatMul"):
        return False
    return all(constant_tensor(operand) is None for operand in node.inputs)


def _scales_exactly(node: ir.Node) -> bool:
    """A power of two changes only the exponent, so it excuses no comparison that flips."""
    factors = {"Mul": node.inputs, "Div": node.inputs[1:]}.get(node.op_type, ())
    tensors = (t for t in map(constant_tensor, factors) if t is not None and t.dtype in FLOATS)
    small = (tensor.numpy() for tensor in tensors if tensor.nbytes <= INLINE_BYTES)
    return not node.domain and any((np.abs(np.frexp(each)[0]) == 0.5).all() for each in small)


def is_very_noisy(node: ir.Node, shapes: Shapes) -> bool:
    """Whether `node` may be off by many ulps of a result, as a long sum or a gate is."""
    is_gate = node.op_type in _GATES or node.op_type in _GATED
    return is_gate or summed_axes(node, shapes) is not None


def _inlined(rw: Builder, call: ir.Node) -> Sequence[ir.Value]:
    function = rw.model.functions[call.op_identifier()]
    attributes = (*function.attributes.values(), *call.attributes.values())
    return rw.inline(
        function.graph, call.inputs, {a.name: a for a in attributes if a.value is not None}
    )
