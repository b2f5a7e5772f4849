"""The nodes that float16 would break on inputs unlike the samples, and so must stay float32."""

import math
from collections.abc import Sequence

import numpy as np

from graphopt import DataType, Node, Rewriter, Value
from graphopt.toolkit import ELEMENTWISE, REARRANGEMENTS, exact_quotient, feeds_a_step

from ...common.cuda_kernels import missing_kernel
from ...common.cuda_placement import EXPANDED, place
from .ports import Ports, ports_of

LARGEST = 65504.0
# Samples may show a quarter of that, so that louder inputs still fit.
_LOUDEST = LARGEST / 4
_SMALLEST_NORMAL = 2.0**-14
_SHORT_INTEGERS = (DataType.BOOL, DataType.INT8, DataType.UINT8)
# The power in which each sums its elements. CUDA does that in float16.
_SUMS = {
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceL1", "ReduceLogSum"), 1),
    **dict.fromkeys(("ReduceL2", "ReduceSumSquare"), 2),
}
_ACCUMULATING = ("CumSum", "ReduceProd", "ReduceLogSumExp", "LpNormalization", "LpPool")
# To these, a huge number only means "more than anything".
_TAKE_BOUNDS = ("Add", "Attention", "Clip", "Max", "Min", "MultiHeadAttention", "Pad", "Where")
_CARRYING = (*ELEMENTWISE, *REARRANGEMENTS, "Concat", "Gather", "Slice", "Trilu", "ReduceMax")


class Hazards:
    """
    ports: the nodes that may be converted, in running order.
    reasons: why others may not.
    masks: values that follow from a huge constant and from no weights or activations.
    """

    def __init__(self, rw: Rewriter) -> None:
        self.ports: dict[Node, Ports] = {}
        self.reasons: dict[Node, str] = {}
        self.masks: set[Value] = set()
        self._rw, self._on_host = rw, place(rw).on_host
        self._counts: set[Value] = set()
        self._masked: set[Value] = set()
        nodes = list(rw.model.graph.all_nodes())
        for node in nodes:
            self._trace(node)
        converts = rw.target.computes_in_half
        candidates = {node: ports for node in nodes if converts and (ports := ports_of(rw, node))}
        self._peaks = _peaks(rw, candidates)
        for node, ports in candidates.items():
            if node.op_type in ("Shape", "Size"):
                self.ports[node] = ports
            elif reason := self._reason(node, ports):
                self.reasons[node] = reason
            else:
                self.ports[node] = ports

    def needs_exact_weights(self, node: Node) -> bool:
        """Whether a rounded constant would grow with a position, or move a whole number."""
        is_counting = not self._counts.isdisjoint(node.outputs)
        return is_counting or self._rw.is_kept(node) or any(map(feeds_a_step, node.outputs))

    def _trace(self, node: Node) -> None:
        """Follow the floats that come from integers, and those that come from huge constants."""
        rw = self._rw
        floats = [v for v in node.inputs if v and rw.shapes.dtype(v) == DataType.FLOAT]
        self.masks.update(v for v in floats if _constant_peak(rw, v) > LARGEST)
        computed = [value for value in floats if rw.tensor(value) is None]
        if node.op_type == "ConstantOfShape":
            filling = rw.attribute(node, "value")
            is_huge = filling is not None and abs(float(filling.numpy().item())) > LARGEST
            self.masks.update(node.outputs if is_huge else ())
        elif node.op_type == "Range" or (node.op_type == "Cast" and not floats):
            source = rw.shapes.dtype(next(filter(None, node.inputs)))
            is_wide = source not in (*_SHORT_INTEGERS, DataType.FLOAT16)
            self._counts.update(node.outputs if is_wide else ())
        elif node.op_type in (*_CARRYING, "MatMul", "CumSum") and floats:
            is_bare = all(value in self._counts or value in self.masks for value in computed)
            if not self.masks.isdisjoint(floats):
                is_made = is_bare or node.op_type not in _TAKE_BOUNDS
                (self.masks if is_made else self._masked).update(node.outputs)
            elif not self._masked.isdisjoint(floats):
                self._masked.update(node.outputs)
            elif computed and is_bare and node.op_type not in ("Sin", "Cos"):
                self._counts.update(node.outputs)

    def _reason(self, node: Node, ports: Ports) -> str | None:
        rw = self._rw
        inputs = [value for at in ports.inputs if (value := node.inputs[at])]
        outputs = [node.outputs[at] for at in ports.outputs]
        if rw.is_kept(node):
            return "--keep names it"
        if node.op_type not in EXPANDED and (missing := missing_kernel(rw, node, as_half=True)):
            return missing
        if not self._on_host.isdisjoint(node.outputs) or not self._on_host.isdisjoint(inputs):
            return "it computes with sizes"
        if not self._counts.isdisjoint(outputs) or (
            node.op_type in ("Sin", "Cos", "Cast") and not self._counts.isdisjoint(inputs)
        ):
            return "it computes with positions or counts, which float16 holds only to 2,048"
        is_bound = node.op_type in _TAKE_BOUNDS and self.masks.isdisjoint(outputs)
        if not is_bound and not self.masks.isdisjoint((*inputs, *outputs)):
            return "it makes a mask, or has a constant beyond the range of float16"
        if any(0 < _constant_peak(rw, value) < _SMALLEST_NORMAL for value in inputs):
            return "it has a constant that float16 would round away"
        if any(map(feeds_a_step, (*inputs, *outputs))):
            return "its last bit can decide a whole number"
        ordinary = (v for v in (*inputs, *outputs) if v not in self.masks and v not in self._masked)
        if not (peak := max((self._peaks.get(v, 0) for v in ordinary), default=0)) <= _LOUDEST:
            return f"its values reach {peak:.3g}, which leaves float16 no headroom"
        if node.op_type in _ACCUMULATING or not self._is_short_sum(node, inputs):
            return "its sum could overflow, or lose its small terms"
        return None

    def _is_short_sum(self, node: Node, inputs: Sequence[Value]) -> bool:
        if node.op_type not in _SUMS:
            return True
        before, after = (self._rw.shapes.shape(value) for value in (inputs[0], node.outputs[0]))
        if before is None or after is None:
            return False
        terms = exact_quotient(math.prod(before), math.prod(after))
        peak = self._peaks.get(inputs[0], math.inf) ** _SUMS[node.op_type]
        return isinstance(terms, int) and bool(terms * peak <= _LOUDEST)


def _constant_peak(rw: Rewriter, value: Value) -> float:
    array = rw.constant(value)
    return 0.0 if array is None else float(max(array.max(initial=0), -array.min(initial=0)))


def _peaks(rw: Rewriter, nodes: dict[Node, Ports]) -> dict[Value, float]:
    """The largest magnitude of each port on the samples. It is infinite where none reaches it."""
    peaks: dict[Value, float] = {}
    for graph in dict.fromkeys(node.graph or rw.graph for node in nodes):
        ports = (
            value
            for node, (inputs, outputs) in nodes.items()
            if node.graph is graph
            for value in (
                *(node.inputs[at] for at in inputs),
                *(node.outputs[at] for at in outputs),
            )
        )
        values = [v for v in dict.fromkeys(ports) if v and rw.tensor(v) is None]
        largest = [rw.op.ReduceMax(rw.op.Abs(value), keepdims=0) for value in values]
        seen = list(rw.calibration.observe(graph, largest)) if values else []
        found = np.max(seen, axis=0) if seen else np.full(len(values), np.inf)
        for value, peak in zip(
            values, np.nan_to_num(found, nan=np.inf, posinf=np.inf), strict=True
        ):
            peaks[value] = max(peaks.get(value, 0), float(peak)) if seen else peaks.get(value, peak)
    return peaks
