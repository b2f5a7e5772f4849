"""What a check must know about a set of nodes: how they round, and whether they are random."""

import math
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from graphopt.check.judging import Rounding
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import is_random, nested

_PRODUCTS = ("Conv", "Gemm", "MatMul")
_COMPARING = frozenset(
    "ArgMax ArgMin Equal Greater GreaterOrEqual Hardmax Less LessOrEqual TopK".split()
)
_WITHOUT_ROUNDING = _COMPARING | frozenset(
    "Abs And Cast CastLike Ceil Clip Concat Constant ConstantOfShape DepthToSpace Expand "
    "Flatten Floor Gather GatherElements GatherND Identity If IsInf IsNaN Max MaxPool Min Neg "
    "NonZero Not Or Pad ReduceMax ReduceMin Relu Reshape Round Shape Sign Size Slice "
    "SpaceToDepth Split Squeeze ThresholdedRelu Tile Transpose Trilu Unsqueeze Where Xor".split()
)
_LOCAL = frozenset(
    "Add BatchNormalization Clip Conv Div Gemm HardSigmoid HardSwish LeakyRelu MatMul Mul Neg Relu "
    "Sigmoid Sub Tanh".split()
)
_LABELS: tuple[Callable[[ir.Node], str | None], ...] = (
    lambda node: node.outputs[0].name,
    lambda node: node.name,
    lambda node: node.op_type,
)


def rounding_of(nodes: Iterable[ir.Node]) -> Rounding:
    operators = {node.op_type for node in nested(nodes)}
    if operators <= _WITHOUT_ROUNDING:
        return Rounding.NONE
    return Rounding.TIES if operators & _COMPARING else Rounding.SMOOTH


def longest_sum(nodes: Iterable[ir.Node]) -> int:
    """The most terms that a product with constant weights adds up."""
    lengths = [0]
    for node in nested(nodes):
        weight = node.inputs[1] if node.op_type in _PRODUCTS and not node.domain else None
        tensor = None if weight is None else constant_tensor(weight)
        if tensor is not None and len(shape := tensor.shape.numpy()) > 1:
            outputs_first = node.op_type == "Conv" or node.attributes.get_int("transB")
            lengths.append(math.prod(shape[1:]) if outputs_first else shape[-2])
    return max(lengths)


def is_local(nodes: Iterable[ir.Node]) -> bool:
    """Whether `nodes` do the same at every place of a tensor, so that a part of it tells all."""
    return all(not node.domain and node.op_type in _LOCAL and _is_narrow(node) for node in nodes)


def _is_narrow(node: ir.Node) -> bool:
    """Whether `node` reads only a few places side by side, and all of their channels."""
    if node.op_type not in ("MatMul", "Gemm", "Conv"):
        return True
    weight = None if node.inputs[1] is None else constant_tensor(node.inputs[1])
    if weight is None or node.op_type != "Conv":
        return weight is not None
    steps = [*node.attributes.get_ints("strides", ()), *node.attributes.get_ints("dilations", ())]
    return max(steps, default=1) <= 2 and max(weight.shape.numpy()[2:], default=1) <= 7


def random_nodes(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    return [node for node in nested(nodes) if is_random(node)]


def paired_seeds(old: Sequence[ir.Node], new: Sequence[ir.Node]) -> dict[ir.Node, int]:
    """A seed of its own for each random node, which its counterpart on the other side shares.

    Counterparts have the same output, or else the same name, or else the same turn.
    """
    seeds = {node: seed for seed, node in enumerate(old, start=1)}
    unpaired = [node for node in old if node not in new]
    for label in _LABELS:
        for node in new:
            twin = next((o for o in unpaired if label(o) and label(o) == label(node)), None)
            if node not in seeds and twin is not None:
                seeds[node] = seeds[twin]
                unpaired.remove(twin)
    return seeds | {node: len(old) + at for at, node in enumerate(new, 1) if node not in seeds}
