"""Which form each layer could take, with all its numbers. Nothing here looks at the budget."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Self

from graphopt import DataType, Node, Rewriter, Value

from .chains import Chains, Stage
from .cost import SLOWER, CostModel, Load, float_time
from .dialect import Dialect, Form
from .drafting import Drafter
from .grids import Family, GridChooser
from .layers import Layer, find_layers, frees_weight
from .recipes import Fitter, Recipe
from .statistics import Statistics

# Quantizing all weights is worth as much as saving this share of the time.
_WORTH_OF_SIZE = 0.1


class Candidates:
    """
    recipes: the quantized version of each layer that has one, in the graph's order.
    reasons: why the other nodes with weights have none, or have only int8 weights.
    """

    def __init__(self, rw: Rewriter, limit: int) -> None:
        self._rw, self._dialect = rw, Dialect.of(rw.target)
        layers, reasons = find_layers(rw)
        self.reasons: dict[Node, str] = reasons
        forms = {layer: self._wanted_form(layer) for layer in layers}
        written = [(value, 1) for value in self._chains(forms).by_output]
        self.statistics = Statistics(rw, layers, written)
        forms = self._measurable(forms)
        self.loads = {layer: self._load(layer) for layer in forms}
        if rw.options.int8 == "auto":
            forms |= dict.fromkeys(self._slower_in_integers(forms), Form.WEIGHTS)
        forms = self._without_growth(forms)
        self.chains = self._chains(forms)
        self.cost = CostModel(rw, list(forms), self.loads, self.chains)
        self._chooser, self._limit = GridChooser(rw, forms, self.statistics, self.chains), limit
        self.families = self._chooser.families
        self.grids = self._chooser.grids()
        self.recipes = self._fitted(forms)
        self.time = sum(float_time(layer, self.loads[layer]) for layer in forms)

    def without_profiles(self, families: Collection[Family]) -> Self:
        """A copy in which the layers next to `families` are fitted to plain grids."""
        other = copy.copy(self)
        other.grids = self._chooser.grids(families)
        layers = [layer for family in families for layer in self.neighbours(family)]
        other.recipes = self.recipes | other._fitted({it: self.recipes[it].form for it in layers})
        return other

    def neighbours(self, family: Family) -> list[Layer]:
        stages = (self.chains.by_output.get(value) for value, _ in family.sites)
        return [*family.readers, *(stage.layer for stage in stages if stage and stage.layer)]

    def draft(self, layers: Collection[Layer]) -> dict[Value, Value]:
        """What replaces which value when `layers` are quantized together."""
        drafters: dict[object, Drafter] = defaultdict(lambda: Drafter(self._rw, self.grids))
        return {step.output: drafters[step.output.graph].step(step) for step in self.steps(layers)}

    def steps(self, layers: Collection[Layer]) -> list[Recipe | Stage]:
        """The recipes of `layers` and the links between them, in running order."""
        by_node: dict[Node, list[Recipe | Stage]] = defaultdict(list)
        for layer in layers:
            by_node[layer.node].append(self.recipes[layer])
        for link in self.chains.links_between(layers):
            by_node[link.node].append(link)
        return [step for node in self._rw.model.graph.all_nodes() for step in by_node[node]]

    def gains(self, layers: Sequence[Layer]) -> dict[Layer, float]:
        """The worth of each layer beside the others. In auto mode, slower ones are left out."""
        integers = [layer for layer in layers if self.recipes[layer].form is not Form.WEIGHTS]
        if self._rw.options.int8 == "auto":
            savings = self.cost.paying(integers)
        else:
            savings = {layer: float_time(layer, self.loads[layer]) for layer in integers}
        per_weight = _WORTH_OF_SIZE * max(self.time, 1) / sum(each.size for each in self.recipes)
        return {
            layer: savings.get(layer, 0) + layer.size * per_weight
            for layer in layers
            if layer in savings or self.recipes[layer].form is Form.WEIGHTS
        }

    def _fitted(self, forms: Mapping[Layer, Form]) -> dict[Layer, Recipe]:
        fitter = Fitter(self._rw, self.statistics, self.grids, self._limit)
        return {
            layer: fitter.recipe(layer, form, self.chains.by_node.get(layer.node))
            for layer, form in forms.items()
        }

    def _wanted_form(self, layer: Layer) -> Form:
        mode, has_data = self._rw.options.int8, self._rw.options.calibration is not None
        if mode == "weights" or layer.is_table:
            return Form.WEIGHTS
        if layer.dtype != DataType.FLOAT:
            self.reasons[layer.node] = "the integer kernels give float32"
            return Form.WEIGHTS
        if mode == "auto" and not has_data and layer.node.graph is not self._rw.model.graph:
            # A body is most often a decoder's step, where unseen outliers change the tokens.
            self.reasons[layer.node] = "integer arithmetic in a body needs --calibration"
            return Form.WEIGHTS
        if layer.is_product:
            # Ranges found at run time cost ONNX Runtime no time to speak of, and never clip.
            prefers_dynamic = self._dialect.kernels or not has_data
            is_dynamic = mode == "dynamic" or (mode == "auto" and prefers_dynamic)
            return Form.DYNAMIC if is_dynamic else Form.STATIC
        if not layer.is_conv:
            self.reasons[layer.node] = "there is no integer ConvTranspose"
        elif mode == "dynamic":
            self.reasons[layer.node] = "a dynamic integer Conv is slower than a float one"
        elif not has_data:
            self.reasons[layer.node] = "an integer Conv needs --calibration"
        else:
            return Form.STATIC
        return Form.WEIGHTS

    def _chains(self, forms: Mapping[Layer, Form]) -> Chains:
        convs = [layer for layer, form in forms.items() if layer.is_conv and form is Form.STATIC]
        return Chains(self._rw, [] if self._dialect.symmetric else convs)

    def _measurable(self, forms: Mapping[Layer, Form]) -> dict[Layer, Form]:
        stages, kept = self._chains(forms).by_node, {}
        for layer, form in forms.items():
            sites = [] if layer.is_table else [layer.site]
            if stage := stages.get(layer.node):
                sites.append((stage.output, 1))
            if all(map(self.statistics.is_usable, sites)):
                kept[layer] = form
            else:
                self.reasons[layer.node] = (
                    "no sample reaches it with values that are there and finite"
                )
        return kept

    def _without_growth(self, forms: Mapping[Layer, Form]) -> dict[Layer, Form]:
        nodes, kept = {layer.node for layer in forms}, {}
        for layer, form in forms.items():
            if form is not Form.WEIGHTS or frees_weight(layer, nodes):
                kept[layer] = form
            else:
                self.reasons[layer.node] = "something else needs its weight in float"
        return kept

    def _load(self, layer: Layer) -> Load:
        if layer.is_table:
            return Load(0, 0)
        places, channels = (
            self.statistics.places(layer.site),
            len(self.statistics.total(layer.site).squares),
        )
        strides = self._rw.attribute(layer.node, "strides") if layer.is_conv else None
        return Load(places * channels, places / math.prod(strides or ()) * layer.filter_count)

    def _slower_in_integers(self, forms: Mapping[Layer, Form]) -> Sequence[Layer]:
        cost = CostModel(self._rw, list(forms), self.loads, self._chains(forms))
        wanted = [layer for layer, form in forms.items() if form is not Form.WEIGHTS]
        faster = cost.paying(wanted)
        slower = [layer for layer in wanted if layer not in faster]
        for layer in slower:
            self.reasons[layer.node] = SLOWER
        return slower
