"""A model in the making, with the shape of every tensor on every sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
from hypothesis import strategies as st
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Item = TypeVar("Item")
Array = NDArray[Any]

# The lengths of an axis, one for each sample. They differ if the axis is dynamic.
Length = tuple[int, int, int]
Shape = tuple[Length, ...]

_SYMBOLS: dict[Length, str] = {(2, 1, 3): "N", (5, 8, 4): "H", (7, 3, 6): "W"}
_MAX_ELEMENTS, _MAX_RANK = 20_000, 5
ONE: Length = (1, 1, 1)


def fixed(size: int) -> Length:
    return (size, size, size)


def is_fixed(length: Length) -> bool:
    return len(set(length)) == 1


def each(function: Any, *lengths: Length) -> Length:
    """Apply `function` to the lengths on each sample."""
    a, b, c = (int(function(*(length[sample] for length in lengths))) for sample in range(3))
    return a, b, c


def product(lengths: Sequence[Length]) -> Length:
    return each(lambda *sizes: math.prod(sizes), *lengths)


def replaced(shape: Shape, axis: int, *lengths: Length) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


@dataclass(frozen=True)
class Tensor:
    """`is_exact` if no rounding went into it, so that steps and comparisons are safe on it."""

    name: str
    shape: Shape
    is_exact: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_modest(self) -> bool:
        return 1 <= self.rank <= _MAX_RANK and max(product(self.shape)) <= _MAX_ELEMENTS


class Sketch:
    """Collects nodes. Every choice goes through Hypothesis, so that a failure shrinks."""

    def __init__(self, draw: st.DrawFn, opset: int, dtype: str) -> None:
        self.draw, self.opset, self.dtype = draw, opset, np.dtype(dtype)
        self.element_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.samples: list[dict[str, Any]] = [{}, {}, {}]
        self.nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._tensors: list[Tensor] = []
        self._random = np.random.default_rng(0)
        self._count = 0

    def pick(self, choices: Sequence[Item]) -> Item:
        return choices[self.between(0, len(choices) - 1)]

    def between(self, low: int, high: int) -> int:
        return self.draw(st.integers(low, high))

    def either(self) -> bool:
        return self.draw(st.booleans())

    def rarely(self, one_in: int = 6) -> bool:
        return self.between(1, one_in) == one_in

    def axis(self, x: Tensor) -> int:
        return self.between(0, x.rank - 1)

    def from_either_end(self, axis: int, rank: int) -> int:
        """`axis`, sometimes counted from the end where the opset allows that."""
        return axis - rank if self.opset >= 11 and self.either() else axis

    def new_input(self, shape: Shape | None = None) -> Tensor:
        if shape is None:
            lengths = [*map(fixed, (4, 6, 2, 3, 1, 8)), *_SYMBOLS]
            batch, channels = self.pick([*_SYMBOLS][:1] * 2 + lengths[2:5]), self.pick(lengths[:6])
            shape = (batch, channels, *(self.pick(lengths) for _ in range(self.pick([2, 1, 0]))))
        name = self._name("x")
        dims = [length[0] if is_fixed(length) else _SYMBOLS[length] for length in shape]
        self._inputs.append(helper.make_tensor_value_info(name, self.element_type, dims))
        for index, sample in enumerate(self.samples):
            sizes = [length[index] for length in shape]
            sample[name] = (2 * self._random.standard_normal(sizes)).astype(self.dtype)
        self._tensors.append(Tensor(name, shape, is_exact=True))
        return self._tensors[-1]

    def like(self, x: Tensor) -> Tensor:
        """Some tensor of the same shape as `x`: an earlier one, a new input, or `x` itself."""
        if all(is_fixed(length) or length in _SYMBOLS for length in x.shape) and self.rarely(4):
            return self.new_input(x.shape)
        return self.pick([tensor for tensor in self._tensors if tensor.shape == x.shape] or [x])

    def weight(self, *shape: int, scale: float = 1.0, positive: bool = False) -> Array:
        """Random numbers that keep clear of zero. Now and then they repeat an earlier weight."""
        random = np.random.default_rng(0) if self.rarely(4) else self._random
        signs = 1 if positive else random.choice([-1, 1], shape)
        return np.asarray(scale * signs * random.uniform(0.5, 1.5, shape), self.dtype)

    def constant(self, data: Any) -> str:
        """The name of a new weight. Python floats take the model's type, and integers int64."""
        array = np.asarray(data)
        if not isinstance(data, np.ndarray | np.generic):
            array = array.astype(self.dtype if array.dtype.kind == "f" and array.size else np.int64)
        self._weights.append(numpy_helper.from_array(array, self._name("c")))
        return self._weights[-1].name

    def names(self, op_type: str, *inputs: Any, outputs: int = 1, **keywords: Any) -> list[str]:
        """Add a node. A keyword becomes an input if the opset wants that, and None is left out."""
        formal = [formal.name for formal in onnx.defs.get_schema(op_type, self.opset).inputs]
        operands = dict(enumerate(inputs))
        attributes = {name: value for name, value in keywords.items() if value is not None}
        for name in [name for name in attributes if name in formal]:
            operands[formal.index(name)] = attributes.pop(name)
        given = [self._operand(operands.get(at, "")) for at in range(max(operands) + 1)]
        results = [self._name("v") for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, given, results, **attributes))
        return results

    def raw(self, op_type: str, *inputs: Any, **keywords: Any) -> str:
        """Add a node whose result is not data of the model's type, or is of no further use."""
        return self.names(op_type, *inputs, **keywords)[0]

    def node(
        self, op_type: str, *inputs: Any, to_shape: Shape | None = None, **keywords: Any
    ) -> Tensor:
        """Add a node whose result has `to_shape`, or else the shape of its first tensor."""
        tensors = [operand for operand in inputs if isinstance(operand, Tensor)]
        shape = tensors[0].shape if to_shape is None else to_shape
        is_exact = op_type in _EXACT and all(tensor.is_exact for tensor in tensors)
        self._tensors.append(Tensor(self.raw(op_type, *inputs, **keywords), shape, is_exact))
        return self._tensors[-1]

    def branch(self, op_type: str, x: Tensor) -> onnx.GraphProto:
        """A body for If that applies a unary operator to `x`."""
        name = self._name("b")
        result = helper.make_tensor_value_info(name, self.element_type, None)
        return helper.make_graph([helper.make_node(op_type, [x.name], [name])], name, [], [result])

    def is_read(self, x: Tensor) -> bool:
        return any(x.name in node.input for node in self.nodes)

    def model(self, outputs: Sequence[Tensor]) -> onnx.ModelProto:
        declared = [
            helper.make_tensor_value_info(x.name, self.element_type, [None] * x.rank)
            for x in dict.fromkeys(outputs)
        ]
        graph = helper.make_graph(self.nodes, "generated", self._inputs, declared, self._weights)
        opsets = [helper.make_opsetid("", self.opset)]
        version = max(helper.find_min_ir_version_for(opsets), 4)
        return helper.make_model(graph, opset_imports=opsets, ir_version=version)

    def _operand(self, operand: Any) -> str:
        if isinstance(operand, Tensor):
            return operand.name
        return operand if isinstance(operand, str) else self.constant(operand)

    def _name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"


_EXACT = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Squeeze"}
    | {"Tile", "Transpose", "Unsqueeze", "Abs", "Neg", "Relu"}
)
