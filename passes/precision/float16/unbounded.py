"""The values whose range no sample shows, because it depends on lengths or on what is masked."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from onnx_ir import Graph

from graphopt import DataType, Node, Rewriter, Value
from graphopt.toolkit import BROADCASTING, ELEMENTWISE, FLOATS, REARRANGEMENTS

from ...common.uses import readers
from .attention import mask_of
from .sums import PRODUCTS, REDUCING, SUMMING, share_axis, terms_of

LARGEST = 65504.0
# From here on float16 has steps of a half, so a score that is added to such a number is lost.
_LEAST_MASK = 1000.0
_SHORT_INTEGERS = (DataType.BOOL, DataType.INT8, DataType.UINT8)
_MOVING = (*REARRANGEMENTS, "Concat", "Gather", "GatherElements", "Pad", "Slice", "Split", "Trilu")
_ADDING = ("Add", "Gemm", "Sub", "Sum", "Where")
BOUNDING = ("Clip", "Max", "Min")
_LINEAR = (*_MOVING, *_ADDING, *BOUNDING, "Cast", "Div", "Mul", "Neg", "ScatterND")
# Their results stay in a fixed range, and so do those of the norms.
_SQUASHING = (
    *("Softmax", "Hardmax", "Sigmoid", "HardSigmoid", "Tanh", "Softsign", "Erf", "Sign"),
    *("Sin", "Cos", "Atan", "GRU", "LSTM", "RNN"),
)
# To these, a huge negative number only means "leave this out".
_UNMASKING = (
    *(*_SQUASHING, "Exp", "LogSoftmax", "ReduceLogSumExp"),
    *("ArgMax", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "TopK"),
)
_POWERS = {"Sqrt": 0.5, "Reciprocal": -1.0}


class Unbounded:
    """
    growth: the power of a dynamic size with which a value may grow, as a sum over that size does.
    masks: values that may hold a huge number, which leaves an element out.
    counts: floats that follow from integers alone.
    terms: how many times one term the sums of a node can be.
    """

    def __init__(self, rw: Rewriter) -> None:
        self.growth: dict[Value, float] = defaultdict(float)
        self.masks: set[Value] = set()
        self.counts: set[Value] = set()
        self.terms: dict[Node, float] = {}
        self._rw, self._shares = rw, dict[Value, int]()
        inputs = (value for value in rw.model.graph.inputs if rw.shapes.dtype(value) in FLOATS)
        self.masks.update(value for value in inputs if _is_used_as_mask(rw, value))
        self._trace(rw.model.graph)

    def __contains__(self, value: Value | None) -> bool:
        return value is not None and (value in self.masks or self.growth[value] > 0)

    def _trace(self, graph: Graph) -> None:
        for node in graph:
            if bodies := [
                it.as_graph() for it in node.attributes.values() if it.type.name == "GRAPH"
            ]:
                self._trace_bodies(node, bodies)
                continue
            self.terms[node] = terms_of(self._rw, node, self._shares)
            if (axis := share_axis(self._rw, node, self._shares)) is not None:
                self._shares[node.outputs[0]] = axis
            self._trace_masks(node)
            self._trace_counts(node)
            self.growth.update(dict.fromkeys(node.outputs, self._growth(node)))
            if node.op_type in _SQUASHING or _is_norm(node):
                self.growth[node.outputs[0]] = 0

    def _trace_bodies(self, node: Node, bodies: Sequence[Graph]) -> None:
        """State that a round can pass on undiminished may grow with the number of rounds."""
        for body in bodies:
            self._hand_on(zip(node.inputs, body.inputs, strict=False))
            is_loop = node.op_type == "Loop"
            scanned = self._rw.attribute(node, "num_scan_inputs", 0)
            inputs, results = body.inputs[2 * is_loop :], body.outputs[is_loop:]
            states = dict(zip(inputs[: len(inputs) - scanned], results, strict=False))
            given = {state: self.growth[state] for state in states}
            self.growth.update(dict.fromkeys([*body.inputs[:is_loop], *states], 1))
            if states:
                self._trace(body)
                self.growth.update({it: max(given[it], self.growth[states[it]]) for it in states})
            self._trace(body)
            self._hand_on(zip(results, node.outputs, strict=False))

    def _hand_on(self, pairs: Iterable[tuple[Value | None, Value]]) -> None:
        for source, value in pairs:
            if source is not None:
                self.growth[value] = max(self.growth[value], self.growth[source])
                self.masks.update([value] * self._is_mask(source))
                self.counts.update([value] * (source in self.counts))

    def _growth(self, node: Node) -> float:
        rw, kind, result = self._rw, node.op_type, node.outputs[0]
        dtype, sizes = rw.shapes.dtype(result), rw.shapes.contents(result)
        if sizes is not None or kind in ("Shape", "Size"):
            return sizes is None or not all(isinstance(size, int | float) for size in sizes)
        if dtype == DataType.BOOL or kind == "ConstantOfShape" or _is_clipped(rw, node):
            return 0
        data = [v for v in node.inputs if v is not None and v is not mask_of(node)]
        if kind not in (*BROADCASTING, "Concat", "Range"):
            data = [value for value in data if rw.shapes.dtype(value) in FLOATS] or data[:1]
        powers = [self.growth[value] for value in data] or [0]
        if kind == "Div":
            return powers[0] - powers[1]
        if kind == "Pow":
            exponent = rw.constant(node.inputs[1])
            return max(powers) if exponent is None else powers[0] * float(exponent.max(initial=-9))
        if kind in ("ReduceMean", "ReduceLogSum") or kind in _POWERS:
            return powers[0] * _POWERS.get(kind, 1)
        power = sum(powers) if kind in ("Mul", *PRODUCTS) else max(powers)
        is_long = self.terms[node] == math.inf or _calls_a_sum(rw, node)
        return (power * REDUCING.get(kind, 1) + is_long) / (2 if kind == "ReduceL2" else 1)

    def _trace_masks(self, node: Node) -> None:
        rw = self._rw
        sources = [value for value in node.inputs if value is not None and self._is_mask(value)]
        self.masks.update(sources)
        if node.op_type in BOUNDING:  # As a bound, a huge number only means "none".
            sources = [value for value in sources if rw.tensor(value) is None]
        if node.op_type == "ConstantOfShape" and (filling := rw.attribute(node, "value")):
            is_masked = self._masks_with(node.outputs[0], abs(float(filling.numpy().item())))
        else:
            is_carried = _is_call(rw, node) or node.op_type in (
                *_LINEAR,
                *ELEMENTWISE,
                "LogSoftmax",
            )
            is_masked = bool(sources) and is_carried and node.op_type not in (*_SQUASHING, "Exp")
        if is_masked:
            self.masks.update(v for v in node.outputs if rw.shapes.dtype(v) in (*FLOATS, None))

    def _is_mask(self, value: Value) -> bool:
        is_float = self._rw.shapes.dtype(value) in FLOATS
        return value in self.masks or (is_float and self._masks_with(value, peak(self._rw, value)))

    def _masks_with(self, value: Value, number: float) -> bool:
        return number > LARGEST or (number >= _LEAST_MASK and _is_used_as_mask(self._rw, value))

    def _trace_counts(self, node: Node) -> None:
        rw = self._rw
        floats = [v for v in node.inputs if v and rw.shapes.dtype(v) == DataType.FLOAT]
        computed = [value for value in floats if rw.tensor(value) is None]
        if node.op_type == "Range" or (node.op_type == "Cast" and not floats):
            source = rw.shapes.dtype(next(filter(None, node.inputs)))
            is_count = source not in (*_SHORT_INTEGERS, DataType.FLOAT16)
        else:
            is_carried = node.op_type in (*ELEMENTWISE, *_MOVING, "CumSum", "MatMul", "ReduceMax")
            is_bare = bool(computed) and self.counts.issuperset(computed)
            is_count = is_carried and is_bare and node.op_type not in ("Sin", "Cos")
        self.counts.update(node.outputs if is_count else ())


def peak(rw: Rewriter, value: Value) -> float:
    """The largest magnitude in a constant, and 0 for any other value."""
    array = rw.constant(value)
    return 0.0 if array is None else float(max(array.max(initial=0), -array.min(initial=0)))


def _is_used_as_mask(rw: Rewriter, source: Value) -> bool:
    """Whether `source` is added to other values, for a Softmax or for nothing but its like."""
    values, is_added, is_data = [source], False, False
    for value in values:
        for node in readers(value):
            if node.op_type == "Softmax" or mask_of(node) is value:
                return True
            if node.op_type in _LINEAR and (node.op_type != "Gemm" or value not in node.inputs[:2]):
                others = (v for v in node.inputs if v and v is not value and not rw.tensor(v))
                is_added |= node.op_type in _ADDING and any(others)
                floats = (v for v in node.outputs if rw.shapes.dtype(v) in FLOATS)
                values += [result for result in floats if result not in values]
            elif rw.shapes.dtype(node.outputs[0]) in FLOATS and node.op_type not in _UNMASKING:
                is_passed_on = node.op_type in ("Loop", "Scan") or _is_call(rw, node)
                is_added, is_data = is_added or is_passed_on, is_data or not is_passed_on
    return is_added and not is_data


def _is_call(rw: Rewriter, node: Node) -> bool:
    return node.op_identifier() in rw.model.functions


def _is_norm(node: Node) -> bool:
    return node.op_type.endswith(("Norm", "Normalization")) and "Batch" not in node.op_type


def _is_clipped(rw: Rewriter, node: Node) -> bool:
    bounds = [rw.constant(value) for value in node.inputs[1:]] if node.op_type == "Clip" else []
    return len(bounds) == 2 and all(it is not None and np.abs(it) < LARGEST for it in bounds)


def _calls_a_sum(rw: Rewriter, node: Node) -> bool:
    """The sizes inside a function are not known."""
    function = rw.model.functions.get(node.op_identifier())
    nodes = () if function is None else function.graph.all_nodes()
    return any(inner.op_type in SUMMING or _calls_a_sum(rw, inner) for inner in nodes)
