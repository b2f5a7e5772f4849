"""The nodes that float16 would break on inputs unlike the samples, and so must stay float32."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from graphopt import Node, Rewriter, Value
from graphopt.toolkit import REARRANGEMENTS, feeds_a_step

from ...common.cuda_kernels import missing_kernel
from ...common.cuda_placement import EXPANDED, place
from ...common.uses import readers
from ..observing import peaks_of
from .attention import mask_of, takes_any_mask
from .ports import Ports, ports_of
from .sums import PRODUCTS, REDUCING
from .unbounded import BOUNDING, LARGEST, Unbounded, peak

# Samples may show a quarter of the range, so that louder inputs still fit.
_LOUDEST = LARGEST / 4
_SMALLEST_NORMAL = 2.0**-14
# Up to this many terms, as in a head of attention, the samples are taken to show a product's range.
_SHORT_PRODUCT = 256
_ACCUMULATING = ("CumSum", "ReduceProd", "ReduceLogSumExp", "LpNormalization", "LpPool")


class Hazards:
    """
    ports: the nodes that may be converted, in running order.
    reasons: why others may not.
    units: a DequantizeLinear with the layers that read it, which runtimes match as one pattern.
    """

    def __init__(self, rw: Rewriter, computes: bool) -> None:
        self.ports: dict[Node, Ports] = {}
        self.reasons: dict[Node, str] = {}
        self.unbounded = Unbounded(rw)
        self._rw, self._on_host = rw, place(rw).on_host
        nodes = list(rw.model.graph.all_nodes()) if computes else []
        candidates = {node: ports for node in nodes if (ports := ports_of(rw, node))}
        values = (value for node, at in candidates.items() for value in chain(*at.of(node)))
        self._peaks = peaks_of(rw, (value for value in values if rw.tensor(value) is None))
        for node, ports in candidates.items():
            if node.op_type not in ("Shape", "Size") and (reason := self._reason(node, ports)):
                self.reasons[node] = reason
            else:
                self.ports[node] = ports
        self.units = [_unit(node) for node in nodes if node.op_type == "DequantizeLinear"]
        whole = self.in_whole_units(list(self.ports))
        for node in self.ports.keys() - whole:
            self.reasons[node] = "a Cast would part it from its quantized operands"
        self.ports = {node: self.ports[node] for node in whole}

    def in_whole_units(self, nodes: Sequence[Node]) -> list[Node]:
        kept = set(nodes)
        while broken := [it for it in self.units if 0 < len(kept.intersection(it)) < len(it)]:
            kept.difference_update(*broken)
        return [node for node in nodes if node in kept]

    def needs_exact_weights(self, node: Node) -> bool:
        """Whether a rounded constant would grow with a position, or move a whole number."""
        is_counting = not self.unbounded.counts.isdisjoint(node.outputs)
        return is_counting or self._rw.is_kept(node) or any(map(feeds_a_step, node.outputs))

    def _reason(self, node: Node, ports: Ports) -> str | None:
        rw, unbounded = self._rw, self.unbounded
        inputs, outputs = ports.of(node)
        if (mask := mask_of(node)) in unbounded and takes_any_mask(rw, node):
            inputs = [value for value in inputs if value is not mask]
        if node.op_type in BOUNDING:
            inputs = [value for value in inputs if peak(rw, value) <= LARGEST]
        values = [*inputs, *outputs]
        if rw.is_kept(node):
            return "--keep names it"
        if not rw.calibration.reaches(node):
            return "no sample reaches it"
        if node.op_type == "DequantizeLinear" and rw.tensor(node.inputs[0]) is None:
            return "its scale has to be that of the node that quantized its input"
        if node.op_type not in EXPANDED and (missing := missing_kernel(rw, node, as_half=True)):
            return missing
        if not self._on_host.isdisjoint(node.outputs) or not self._on_host.isdisjoint(inputs):
            return "it computes with sizes"
        if not unbounded.masks.isdisjoint(values):
            return "it computes with a mask, or with a constant beyond the range of float16"
        if not unbounded.counts.isdisjoint(
            values if node.op_type in ("Sin", "Cos", "Cast") else outputs
        ):
            return "it computes with positions or counts, which float16 holds only to 2,048"
        if any(value in unbounded for value in values):
            return "its values grow with a dynamic size, or with the rounds of a loop"
        if any(0 < peak(rw, value) < _SMALLEST_NORMAL for value in inputs):
            return "it has a constant that float16 would round away"
        if any(map(feeds_a_step, values)):
            return "its last bit can decide a whole number"
        if not (largest := max((self._peaks.get(v, 0) for v in values), default=0)) <= _LOUDEST:
            return f"its values reach {largest:.3g}, which leaves float16 no headroom"
        if node.op_type in _ACCUMULATING or not self._is_short_sum(node, inputs):
            return "its sum could overflow, or lose its small terms"
        return None

    def _is_short_sum(self, node: Node, inputs: Sequence[Value]) -> bool:
        """CUDA's reductions sum in float16, and its products in float32."""
        terms, peaks = self.unbounded.terms[node], [self._peaks.get(value, 1) for value in inputs]
        if node.op_type in REDUCING:
            return bool(terms * peaks[0] ** REDUCING[node.op_type] <= _LOUDEST)
        is_long = node.op_type in PRODUCTS and _SHORT_PRODUCT < terms < np.inf
        return not is_long or bool(terms * np.prod(peaks[:2]) <= LARGEST)


def _unit(dequantize: Node) -> list[Node]:
    nodes = [dequantize]
    for node in nodes:
        if node is dequantize or node.op_type in REARRANGEMENTS:
            found = (it for it in readers(node.outputs[0]) if it.op_type not in ("Shape", "Size"))
            nodes += [reader for reader in found if reader not in nodes]
    return nodes
