"""Which scheme each layer could take, with all its numbers. Nothing here looks at the budget."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from graphopt import DataType, Node, Rewriter, Value
from graphopt.toolkit import in_parallel

from ..dialect import Dialect, Scheme
from ..float16.unbounded import Unbounded
from ..layers import Layer, find_layers, frees_weight
from .chains import Chains, Stage
from .cost import SLOWER, CostModel, Load, float_time
from .drafting import Drafter, integer_nodes
from .grids import Family, GridChooser
from .recipes import Fitter, Recipe, tied_recipe
from .statistics import Statistics

# Quantizing all weights is worth as much as saving this share of the time.
_WORTH_OF_SIZE = 0.1


class Fitting:
    """
    recipes: the quantized version of each layer that has one, in the graph's order.
    tied: for an embedding that reads the levels of its output layer, the same with its own.
    reasons: why the other nodes with weights have none, or have only int8 weights.
    """

    def __init__(self, rw: Rewriter) -> None:
        self._rw, self._dialect = rw, Dialect.of(rw.target)
        self._growth = Unbounded(rw).growth
        layers, self.reasons = find_layers(rw)
        schemes = {layer: self._wanted_scheme(layer) for layer in layers}
        written = [(value, 1) for value in self._chains(schemes).by_output]
        self.statistics = Statistics(rw, layers, written)
        schemes = self._measurable(schemes)
        self.loads = {layer: self._load(layer) for layer in schemes}
        if rw.options.int8 == "auto":
            schemes |= dict.fromkeys(self._slower_in_integers(schemes), Scheme.WEIGHTS)
        schemes = self._shrinking_the_file(schemes)
        self.chains = self._chains(schemes)
        self.cost = CostModel(rw, list(schemes), self.loads, self.chains)
        self._chooser = GridChooser(rw, schemes, self.statistics, self.chains)
        self.families = self._chooser.families
        self.grids = self._chooser.grids()
        self.recipes = self._fitted(schemes)
        self.tied = self._tied_tables()
        self.loads |= dict.fromkeys(self.tied, Load(0, 0))
        self._tie()
        self.time = sum(float_time(layer, self.loads[layer]) for layer in schemes)

    def without_profiles(self, families: Collection[Family]) -> Self:
        """A copy in which the layers next to `families` are fitted to plain grids."""
        other = copy.copy(self)
        other.grids = self._chooser.grids(families)
        layers = [layer for family in families for layer in self.neighbours(family)]
        other.recipes = self.recipes | other._fitted({it: self.recipes[it].scheme for it in layers})
        other._tie()
        return other

    def neighbours(self, family: Family) -> list[Layer]:
        stages = (self.chains.by_output.get(value) for value, _ in family.sites)
        return [*family.readers, *(stage.layer for stage in stages if stage and stage.layer)]

    def draft(self, layers: Collection[Layer]) -> dict[Value, Value]:
        """What replaces which value when `layers` are quantized together."""
        steps = self.steps(layers)
        new_drafter = partial(Drafter, self._rw, self.grids, integer_nodes(steps))
        drafters: dict[object, Drafter] = defaultdict(new_drafter)
        return {step.output: drafters[step.output.graph].step(step) for step in steps}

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
        integers = [layer for layer in layers if self.recipes[layer].scheme is not Scheme.WEIGHTS]
        if self._rw.options.int8 == "auto":
            savings = self.cost.paying(integers)
        else:
            savings = {layer: float_time(layer, self.loads[layer]) for layer in integers}
        heads = {layer.kin for layer in layers}
        layers = [layer for layer in layers if not layer.head or layer.head.kin in heads]
        per_weight = _WORTH_OF_SIZE * max(self.time, 1) / sum(each.size for each in self.recipes)
        return {
            layer: savings.get(layer, 0) + layer.size * per_weight
            for layer in layers
            if layer in savings or self.recipes[layer].scheme is Scheme.WEIGHTS
        }

    def _fitted(self, schemes: Mapping[Layer, Scheme]) -> dict[Layer, Recipe]:
        fitter, kin = Fitter(self._rw, self.statistics, self.grids), defaultdict(list)
        for layer in schemes:
            kin[layer.kin].append(layer)

        def recipes(layers: Sequence[Layer]) -> list[Recipe]:
            stages = self.chains.by_node
            return [fitter.recipe(it, schemes[it], stages.get(it.node)) for it in layers]

        found = in_parallel(recipes, kin.values(), "fitting the layers")
        by_layer = {recipe.layer: recipe for group in found for recipe in group}
        return {layer: by_layer[layer] for layer in schemes}

    def _tied_tables(self) -> dict[Layer, Layer]:
        heads = {it.weight: it for it in self.recipes if it.is_product and it.transposed}
        tables = (it for it in self.recipes if it.is_table and not it.stored and it.weight in heads)
        return {
            replace(table, head=heads[table.weight]): table
            for table in tables
            if heads[table.weight].factor == 1 and not self._dialect.symmetric
            if self._rw.shapes.shape(table.x) is not None
        }

    def _tie(self) -> None:
        for table in self.tied:
            assert table.head is not None
            self.recipes[table] = tied_recipe(table, self.recipes[table.head])

    def _wanted_scheme(self, layer: Layer) -> Scheme:
        mode, has_data = self._rw.options.int8, not self._rw.calibration.is_synthetic
        if mode == "weights" or layer.is_table:
            return Scheme.WEIGHTS
        if layer.dtype != DataType.FLOAT:
            self.reasons[layer.node] = "the integer kernels give float32"
            return Scheme.WEIGHTS
        if self._rw.calibration.weights_only:
            self.reasons[layer.node] = "integer arithmetic on such inputs needs real samples"
            return Scheme.WEIGHTS
        if mode == "auto" and not has_data and layer.node.graph is not self._rw.model.graph:
            # A body is most often a decoder's step, where unseen outliers change the tokens.
            self.reasons[layer.node] = "integer arithmetic in a body needs real samples"
            return Scheme.WEIGHTS
        # Ranges found at run time cost ONNX Runtime no time to speak of, and never clip. Other
        # runtimes are slower with them than in float.
        is_dynamic = mode == "dynamic" or (mode == "auto" and self._dialect.kernels)
        if self._growth[layer.x] > 0:
            if layer.is_product and (is_dynamic or self._dialect.kernels):
                return Scheme.DYNAMIC
            self.reasons[layer.node] = "its input grows with a dynamic size, past any fixed range"
            return Scheme.WEIGHTS
        if layer.is_product and (is_dynamic or has_data):
            return Scheme.DYNAMIC if is_dynamic else Scheme.STATIC
        if layer.is_product:
            self.reasons[layer.node] = "a product that is fast in most runtimes needs real samples"
        elif not layer.is_conv:
            self.reasons[layer.node] = "there is no integer ConvTranspose"
        elif mode == "dynamic":
            self.reasons[layer.node] = "a dynamic integer Conv is slower than a float one"
        elif not has_data:
            self.reasons[layer.node] = "an integer Conv needs real samples"
        else:
            return Scheme.STATIC
        return Scheme.WEIGHTS

    def _chains(self, schemes: Mapping[Layer, Scheme]) -> Chains:
        convs = [
            layer for layer, scheme in schemes.items() if layer.is_conv and scheme is Scheme.STATIC
        ]
        return Chains(self._rw, [] if self._dialect.symmetric else convs)

    def _measurable(self, schemes: Mapping[Layer, Scheme]) -> dict[Layer, Scheme]:
        stages, kept = self._chains(schemes).by_node, {}
        for layer, scheme in schemes.items():
            sites = [] if layer.is_table else [layer.site]
            if stage := stages.get(layer.node):
                sites.append((stage.output, 1))
            if all(map(self.statistics.is_usable, sites)):
                kept[layer] = scheme
            else:
                self.reasons[layer.node] = (
                    "no sample reaches it with values that are there and finite"
                )
        return kept

    def _shrinking_the_file(self, schemes: Mapping[Layer, Scheme]) -> dict[Layer, Scheme]:
        nodes, kept = {layer.node for layer in schemes}, {}
        for layer, scheme in schemes.items():
            if scheme is not Scheme.WEIGHTS or frees_weight(layer, nodes):
                kept[layer] = scheme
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

    def _slower_in_integers(self, schemes: Mapping[Layer, Scheme]) -> Sequence[Layer]:
        cost = CostModel(self._rw, list(schemes), self.loads, self._chains(schemes))
        wanted = [layer for layer, scheme in schemes.items() if scheme is not Scheme.WEIGHTS]
        faster = cost.paying(wanted)
        slower = [layer for layer in wanted if layer not in faster]
        for layer in slower:
            self.reasons[layer.node] = SLOWER
        return slower
