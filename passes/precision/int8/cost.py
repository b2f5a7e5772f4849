"""A fixed model of the time that layers take, so that every machine makes the same choices.

Times are in picoseconds. They are round figures for ONNX Runtime on one x86 core with VNNI; only
their ratios matter. Where a target says that integers pay, they halve any layer's time.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from graphopt import Rewriter, Value

from ...common.uses import readers
from ..layers import Layer
from .chains import Chains

SLOWER = "integer arithmetic would be slower here than float"

# For one multiplication and addition.
_FLOAT, _FLOAT_DEPTHWISE, _INTEGER, _INTEGER_DEPTHWISE = 10.5, 16.0, 2.8, 10.0
# For one weight, which a layer with few rows has to wait for.
_FETCH_FLOAT, _FETCH_INTEGER = 70.0, 19.0
# For one element of an activation.
_REQUANTIZE, _REQUANTIZE_DEPTHWISE, _TO_INTEGER, _TO_FLOAT, _REORDER = 50, 150, 300, 350, 450
_MULTIPLY = 170
# What an Add and its Relu take in float beyond what they take in integers, conversions included.
_FLOAT_LINK = 900
# For one place, with all its channels, in a depthwise Conv or a Mul by channel.
_PLACE = 8000
# For one element of a patch; and for each run of channels, where patches have to be copied.
_PACK, _COPY_RUN = 20, 2500
_VECTOR_LANES, _INTEGER_LANES, _PRODUCT_LANES = 16, 48, 4
_UNALIGNED_DEPTHWISE = 4

# ONNX Runtime carries a channel order through these, and reorders where two orders meet.
_ORDER_KEEPING = frozenset(
    {"Add", "Sub", "Mul", "Div", "MaxPool", "AveragePool", "Resize", "Concat"}
    | {"Relu", "Clip", "LeakyRelu", "PRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"}
)


@dataclass(frozen=True)
class Load:
    """The elements that a layer reads and writes in a typical run."""

    inputs: float
    outputs: float


def float_time(layer: Layer, load: Load) -> float:
    if layer.is_table:
        return 0.0
    rows = load.outputs / layer.filter_count
    if layer.is_depthwise:
        return rows * layer.size * _FLOAT_DEPTHWISE
    filters = layer.filter_count // layer.groups
    padding = math.ceil(filters / _VECTOR_LANES) * _VECTOR_LANES / filters
    return layer.size * max(rows * _FLOAT * padding, _FETCH_FLOAT)


def rescaling_time(places: float, channels: int) -> float:
    return places * (_PLACE + channels * _MULTIPLY)


def _integer_time(layer: Layer, load: Load) -> float:
    rows = load.outputs / layer.filter_count
    if layer.is_depthwise:
        time = (
            rows * (layer.size * _INTEGER_DEPTHWISE + _PLACE) + load.outputs * _REQUANTIZE_DEPTHWISE
        )
        return time * (_UNALIGNED_DEPTHWISE if layer.groups % _VECTOR_LANES else 1)
    filters = layer.filter_count // layer.groups
    per_element = _INTEGER * max(filters, _INTEGER_LANES) + _PACK
    if layer.taps > 1 and (layer.groups > 1 or layer.shape[1] % _PRODUCT_LANES):
        per_element += _COPY_RUN / layer.shape[1]
    products = max(rows * layer.size / filters * per_element, layer.size * _FETCH_INTEGER)
    conversions = load.inputs * _TO_INTEGER if layer.is_product else 0
    return products + conversions + load.outputs * _REQUANTIZE


class CostModel:
    """What each of `layers` saves by computing in integers, given which others do."""

    def __init__(
        self, rw: Rewriter, layers: Sequence[Layer], loads: Mapping[Layer, Load], chains: Chains
    ) -> None:
        self._loads, self._chains = loads, chains
        self._halves = rw.target.integers_pay
        self._neighbours: dict[Layer, list[tuple[Layer, float]]] = defaultdict(list)
        self._adds_after: dict[Value, int] = defaultdict(int)
        for link in reversed(chains.links):
            for value in link.inputs:
                adds = self._adds_after[link.output] + (link.node.op_type == "Add")
                self._adds_after[value] = max(self._adds_after[value], adds)
        convs = {layer.output: layer for layer in layers if layer.is_conv}
        for layer in convs.values():
            if (before := _conv_before(layer.x, convs)) is not None:
                elements = min(loads[layer].inputs, loads[before].outputs)
                self._neighbours[layer].append((before, elements))
                self._neighbours[before].append((layer, elements))

    def paying(self, layers: Sequence[Layer]) -> dict[Layer, float]:
        """Those of `layers` that save time together, and how much each does."""
        savings = dict.fromkeys(layers, 0.0)
        while savings:
            savings = {layer: self.saving(layer, savings) for layer in savings}
            worst = min(savings, key=savings.__getitem__)
            if savings[worst] > 0:
                break
            del savings[worst]
        return savings

    def saving(self, layer: Layer, integers: Collection[Layer]) -> float:
        load = self._loads[layer]
        if self._halves:
            return float_time(layer, load) / 2
        saving = float_time(layer, load) - _integer_time(layer, load)
        for other, elements in self._neighbours[layer]:
            saving += elements * (_REORDER if other in integers else -_REORDER)
        if (stage := self._chains.by_node.get(layer.node)) is not None:
            # One float input turns a whole row of residual Adds float.
            saving += load.outputs * self._adds_after[stage.output] * _FLOAT_LINK
            for value, elements in ((layer.x, load.inputs), (stage.output, load.outputs)):
                without = self._conversions(value, integers, layer, False)
                saving += elements * (without - self._conversions(value, integers, layer, True))
        return saving

    def _conversions(
        self, value: Value, integers: Collection[Layer], layer: Layer, is_integer: bool
    ) -> float:
        """The time for an element of `value` to reach all readers. Links count as integer."""
        writer = self._chains.by_output.get(value)
        nodes = readers(value)
        written, *read = [
            stage is not None
            and (is_integer if stage.layer is layer else not stage.layer or stage.layer in integers)
            for stage in (writer, *map(self._chains.by_node.get, nodes))
        ]
        if written:
            return _TO_FLOAT if value.is_graph_output() or not all(read) else 0
        return _TO_INTEGER if any(read) else 0


def _conv_before(value: Value, convs: Mapping[Value, Layer]) -> Layer | None:
    """The nearest Conv whose channel order reaches `value`."""
    queue, seen = deque([value]), {value}
    while queue:
        value = queue.popleft()
        if value in convs:
            return convs[value]
        if (node := value.producer()) is not None and node.op_type in _ORDER_KEEPING:
            fresh = [each for each in node.inputs if each is not None and each not in seen]
            seen.update(fresh)
            queue.extend(fresh)
    return None
