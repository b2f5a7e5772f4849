"""int8, for weights and, where that is faster, for arithmetic.

chains              what can hand integers on
statistics          one pass over the samples
grids               the levels of activations
saturation          the levels that weights may take
rounding, recipes   one layer's numbers, and the error that they predict
cost, fitting       the scheme that each layer could take
drafting            the nodes that the target takes
trimming            which profiles are worth their time
shortcuts           the residual inputs that TensorRT wants in int8
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from graphopt import Node, Pass, Replacement, Rewrite, Rewriter, Value
from graphopt.toolkit import Candidate, Form, Search, form_rule

from ..dialect import Dialect, Scheme, least_opset
from ..layers import Layer, Site
from ..reporting import is_quantized_already, require_opset, warn_of_no_layers
from .drafting import Drafter, integer_nodes
from .fitting import Fitting
from .recipes import Recipe, link_error
from .shortcuts import Shortcuts
from .trimming import trim_profiles

# The modelled time, in picoseconds, beyond which no further sample measures sensitivities.
_EFFORT, _MOST_SAMPLES, _AROUND_A_LAYER = 8e12, 8, 1500
_RUNS_OF_A_LARGE_MODEL = 48
# Storing weights alone takes so little time that loading more of them than this would show.
_QUICKLY_LOADED = 1e8
_AROUND_A_RUN = 4000  # for each byte that goes in or out


def quantize(rw: Rewriter) -> Iterator[Form[Any]]:
    if rw.options.int8 is None or is_quantized_already(rw, "int8"):
        return
    require_opset(rw, "int8", least_opset(rw.options, rw.target))
    if rw.options.int8 == "dynamic":
        rw.calibration.require_ranges("--int8 dynamic")
    yield (form := Int8(rw))
    if not form.candidates:
        warn_of_no_layers(rw, "int8", form.reasons)
    elif Dialect.of(rw.target).symmetric and rw.options.int8 != "weights":
        yield Shortcuts(rw)


class Int8(Form[Layer]):
    def __init__(self, rw: Rewriter) -> None:
        super().__init__(rw, "int8")
        self._adopt(Fitting(rw))

    def draft(self, items: Sequence[Layer]) -> dict[Value, Value]:
        return self._fitting.draft(items)

    def gains(self, items: Sequence[Layer]) -> Mapping[Layer, float]:
        return self._fitting.gains(items)

    def choose(self, search: Search[Layer]) -> Sequence[Layer]:
        """Each layer is measured for the report, unless all fit and that would be slow."""
        affordable = self._affordable_samples()
        runs = max(len(self.candidates), 4) if affordable else _RUNS_OF_A_LARGE_MODEL
        computes = any(it.scheme is not Scheme.WEIGHTS for it in self._fitting.recipes.values())
        is_tiny = sum(layer.size for layer in self.candidates) * runs <= _QUICKLY_LOADED
        is_quick = affordable and (computes or is_tiny)
        if is_quick or search.used(list(self.gains(list(self.candidates)))) > 1:
            search.measure(self._measured_samples(affordable), runs)
        if chosen := search.best(runs):
            self._adopt(trim_profiles(self.rw, self._fitting, chosen, search))
        return chosen

    def build(self, items: Sequence[Layer]) -> Generator[Replacement, None, Sequence[Layer]]:
        """Each layer from float to float, so that it is checked alone; then the joins."""
        rw, grids, landed = self.rw, self._fitting.grids, []
        successors: dict[Value, Value] = {}
        written: dict[Site, Value] = {}
        joins: list[tuple[Value, Value]] = []
        integers_at = integer_nodes(steps := self._fitting.steps(items))
        for step in steps:
            drafter = Drafter(rw, grids, integers_at, successors)
            error = step.error if isinstance(step, Recipe) else link_error(step, grids)
            if (yield from self.propose({step.output: (new := drafter.step(step))}, error)):
                landed += [step.layer] if step.layer else []
                successors[step.output] = new
                written |= drafter.written
                joins += [(it, written[at]) for at, it in drafter.read.items() if at in written]
        for again, integers in joins:
            if again.graph is not None and again.graph is integers.graph:
                rw.graph = again.graph
                yield Rewrite({again: integers}, shared=_nodes_between(integers, again))
        return landed

    def _adopt(self, fitting: Fitting) -> None:
        self._fitting, self.reasons = fitting, fitting.reasons
        self.candidates = {
            layer: Candidate(
                recipe.scheme.value,
                [layer.node],
                milder=fitting.tied.get(layer),
                techniques=recipe.techniques,
            )
            for layer, recipe in fitting.recipes.items()
        }

    def _affordable_samples(self) -> int:
        fitting, calibration = self._fitting, self.rw.calibration
        around = sum(load.outputs for load in fitting.loads.values()) * _AROUND_A_LAYER
        sample = fitting.time + around + calibration.traffic * _AROUND_A_RUN
        return int(_EFFORT / max(sample * len(fitting.recipes), 1))

    def _measured_samples(self, affordable: int) -> Sequence[int]:
        """The last sample is among them, since it may take another branch than the first."""
        layers, samples = self._fitting.recipes, self.rw.calibration.fitting
        has_bodies = any(layer.node.graph is not self.rw.model.graph for layer in layers)
        first = min(max(affordable, 1), _MOST_SAMPLES)
        return list(dict.fromkeys([*samples[:first], *[samples[-1]] * has_bodies]))


def _nodes_between(first: Value, last: Value) -> list[Node]:
    """The trip to float and back, which changes no integer."""
    nodes: list[Node] = []
    value: Value | None = last
    while value is not None and value is not first and (node := value.producer()) is not None:
        nodes.append(node)
        value = node.inputs[0]
    return nodes


INT8 = Pass(
    "int8",
    [form_rule(quantize, then_exact=True)],
    description="Quantize to int8 within the accuracy budget, if --int8 asks for it",
    needs=least_opset,
    lossy=True,
)
