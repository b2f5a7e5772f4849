"""The nodes that stand for a quantized layer, in the target's dialect."""

from collections.abc import Container, Mapping, Sequence

import numpy as np

from graphopt import Array, DataType, Node, Rewriter, Value
from graphopt.toolkit import ORT_DOMAIN, PRODUCTS, VIEWS

from ...common.uses import readers
from ..dialect import PER_AXIS_OPSET, Dialect, Scheme
from ..layers import Layer, Site, as_stored
from .chains import Stage
from .grids import Grid
from .recipes import Recipe

_PASSING_INTEGERS = (*VIEWS, "MaxPool", "Slice", "Transpose")


class Drafter:
    """Drafts stages and layers from float to float.

    integer_nodes: those that will compute in integers.
    successors: what has taken the place of values since the layers were found.
    read, written: the integers that stand for a float value, as made from it and as it is made
        from. A later stage of the same drafter reads what an earlier one wrote.
    """

    def __init__(
        self,
        rw: Rewriter,
        grids: Mapping[Site, Grid],
        integer_nodes: Container[Node],
        successors: Mapping[Value, Value] | None = None,
    ) -> None:
        self._rw, self._grids, self._successors = rw, grids, successors or {}
        self._dialect, self._integer_nodes = Dialect.of(rw.target), integer_nodes
        self.read: dict[Site, Value] = {}
        self.written: dict[Site, Value] = {}

    def step(self, step: Recipe | Stage) -> Value:
        return self.layer(step) if isinstance(step, Recipe) else self.link(step)

    def layer(self, recipe: Recipe) -> Value:
        layer = recipe.layer
        if layer.stored:
            return in_type_of(
                self._rw, layer, as_stored(self._rw, layer, self._stored_weight(recipe))
            )
        if layer.is_table:
            return in_type_of(self._rw, layer, self._table(recipe))
        if recipe.scheme is Scheme.WEIGHTS:
            weight = in_type_of(self._rw, layer, self._stored_weight(recipe))
            return self._float_layer(layer, self._now(layer.x), weight, recipe.bias)
        if recipe.result is not None:
            return self._as_float(recipe.output, self._integer_conv(recipe), len(layer.shape))
        if recipe.scheme is Scheme.DYNAMIC:
            return self._dynamic_product(recipe)
        if self._dialect.kernels:
            return self._static_product(recipe)
        x = self._dequantized(layer.site, len(layer.shape))
        return self._float_layer(layer, x, self._weight(recipe, recipe.steps), recipe.bias)

    def link(self, link: Stage) -> Value:
        rw, rank = self._rw, self._rw.rank(link.output)
        sites, result = [(value, 1) for value in link.inputs], self._grids[link.output, 1]
        if not self._dialect.kernels:
            inputs = [self._dequantized(site, rank) for site in sites]
            y = rw.op.QuantizeLinear(rw.copy(link.node, *inputs).outputs[0], *_parameters(result))
        elif link.node.op_type == "MaxPool":
            y = rw.copy(link.node, self._integers(sites[0], rank)).outputs[0]
        else:
            left, right = (self._operands(site, rank) for site in sites)
            y = rw.domain(ORT_DOMAIN).QLinearAdd(*left, *right, *_parameters(result))
        return self._as_float(link.output, y, rank)

    def _integer_conv(self, recipe: Recipe) -> Value:
        rw, layer, source, result = self._rw, recipe.layer, recipe.source, recipe.result
        assert source is not None and result is not None
        rank = len(layer.shape)
        steps = recipe.steps if result.profile is None else recipe.steps / result.profile
        bias = None
        if recipe.bias is not None:
            bias = np.rint(recipe.bias / (np.float64(source.scale) * recipe.steps)).astype(np.int32)
        if self._dialect.kernels:
            weight = (recipe.levels, steps, np.array(0, np.int8))
            operands = (*self._operands(layer.site, rank), *weight, *_parameters(result), bias)
            constants = [None if each is None else rw.value(each) for each in operands]
            return rw.op.QLinearConv(*constants, **layer.node.attributes)
        x = self._dequantized(layer.site, rank)
        biases = [] if bias is None else [self._per_axis(bias, source.scale * steps, 0)]
        y = rw.op.Conv(x, self._weight(recipe, steps), *biases, **layer.node.attributes)
        return rw.op.QuantizeLinear(y, *_parameters(result))

    def _dynamic_product(self, recipe: Recipe) -> Value:
        rw, layer = self._rw, recipe.layer
        x = self._rescaled(layer.site, len(layer.shape))
        levels = rw.value(recipe.levels)
        if self._dialect.kernels:
            y = rw.domain(ORT_DOMAIN).DynamicQuantizeMatMul(
                x, levels, recipe.steps, None, recipe.bias
            )
            return self._plus(y, layer.addend)
        integers, scale, zero = rw.node("DynamicQuantizeLinear", x, outputs=3).outputs
        sums = rw.op.Cast(rw.op.MatMulInteger(integers, levels, zero), to=DataType.FLOAT)
        y = rw.op.Mul(sums, rw.op.Mul(scale, recipe.steps))
        return self._plus(self._plus(y, recipe.bias), layer.addend)

    def _static_product(self, recipe: Recipe) -> Value:
        rw, layer = self._rw, recipe.layer
        x, scale, zero = self._operands(layer.site, len(layer.shape))
        y = rw.domain(ORT_DOMAIN).MatMulIntegerToFloat(
            x, rw.value(recipe.levels), scale, recipe.steps, zero, None, recipe.bias
        )
        return self._plus(y, layer.addend)

    def _table(self, recipe: Recipe) -> Value:
        rw, indices = self._rw, self._now(recipe.layer.x)
        if self._dialect.symmetric:
            return rw.op.Gather(self._weight(recipe, recipe.steps), indices)
        levels = rw.op.Gather(recipe.levels, indices, axis=int(recipe.layer.head is not None))
        if recipe.layer.head and (rank := rw.rank(recipe.layer.x)):
            levels = rw.op.Transpose(levels, perm=[*range(1, rank + 1), 0])
        rows = rw.op.Cast(levels, to=DataType.FLOAT)
        rows = rw.op.Mul(rows, rw.op.Gather(recipe.steps[:, None], indices))
        return rows if recipe.profile is None else rw.op.Mul(rows, 1 / recipe.profile)

    def _float_layer(self, layer: Layer, x: Value, weight: Value, bias: Array | None) -> Value:
        rw = self._rw
        if layer.node.op_type == "MatMul":
            return self._plus(rw.op.MatMul(x, weight), bias)
        if layer.node.op_type == "Gemm":
            return self._plus(rw.op.MatMul(x, weight), layer.addend if bias is None else bias)
        return rw.copy(layer.node, x, weight, *([] if bias is None else [bias])).outputs[0]

    def _plus(self, y: Value, addend: Value | Array | None) -> Value:
        if addend is None:
            return y
        return self._rw.op.Add(y, self._now(addend) if isinstance(addend, Value) else addend)

    def _now(self, value: Value) -> Value:
        return self._successors.get(value, value)

    def _stored_weight(self, recipe: Recipe) -> Value:
        # ONNX Runtime fails to load a body in which it would fuse a DequantizeLinear of outer data.
        is_outermost = recipe.layer.node.graph is self._rw.model.graph
        if is_outermost and self._dialect.symmetric:
            return self._weight(recipe, recipe.steps)
        rw, layer = self._rw, recipe.layer
        steps = recipe.steps.reshape(-1, *[1] * (len(layer.shape) - layer.filter_axis - 1))
        return rw.op.Mul(rw.op.Cast(recipe.levels, to=DataType.FLOAT), steps)

    def _weight(self, recipe: Recipe, steps: Array) -> Value:
        return self._per_axis(recipe.levels, steps, recipe.layer.filter_axis)

    def _per_axis(self, levels: Array, steps: Array, axis: int) -> Value:
        zeros = np.zeros(len(steps), levels.dtype)
        return self._rw.op.DequantizeLinear(levels, steps, zeros, axis=axis)

    def _rescaled(self, site: Site, rank: int) -> Value:
        x, axis, profile = self._now(site[0]), site[1], self._grids[site].profile
        return x if profile is None else self._rw.op.Mul(x, _along(1 / profile, axis, rank))

    def _integers(self, site: Site, rank: int) -> Value:
        if site in self.written:
            return self.written[site]
        if site not in self.read:
            parameters = _parameters(self._grids[site])
            self.read[site] = self._rw.op.QuantizeLinear(self._rescaled(site, rank), *parameters)
        return self.read[site]

    def _operands(self, site: Site, rank: int) -> tuple[Value, Array, Array]:
        return self._integers(site, rank), *_parameters(self._grids[site])

    def _dequantized(self, site: Site, rank: int) -> Value:
        """The rounded value, still divided by its profile."""
        return self._rw.op.DequantizeLinear(*self._operands(site, rank))

    def _as_float(self, output: Value, integers: Value, rank: int) -> Value:
        self.written[output, 1] = integers
        rw, grid = self._rw, self._grids[output, 1]
        if not self._reaches_a_float_layer(output):
            y = self._dequantized((output, 1), rank)
            return y if grid.profile is None else rw.op.Mul(y, _along(grid.profile, 1, rank))
        steps, channels = grid.steps.astype(np.float32), rw.shape(output)[1]
        if rw.opset >= PER_AXIS_OPSET and isinstance(channels, int):
            parameters = np.full(channels, steps), np.full(channels, grid.zero)
            return rw.op.DequantizeLinear(integers, *parameters, axis=1)
        centred = rw.op.Sub(rw.op.Cast(integers, to=DataType.FLOAT), float(grid.zero))
        return rw.op.Mul(centred, _along(steps, 1, rank))

    def _reaches_a_float_layer(self, value: Value) -> bool:
        """Behind a DequantizeLinear with one scale, ONNX Runtime would quantize such a layer as it
        loads the model, with weights that can saturate."""
        return any(
            node.op_type in PRODUCTS
            or (node.op_type in _PASSING_INTEGERS and self._reaches_a_float_layer(node.outputs[0]))
            for node in readers(value)
            if node not in self._integer_nodes
        )


def integer_nodes(steps: Sequence[Recipe | Stage]) -> set[Node]:
    links = {step.node for step in steps if isinstance(step, Stage)}
    return links | {it.layer.node for it in steps if isinstance(it, Recipe) and it.source}


def in_type_of(rw: Rewriter, layer: Layer, value: Value) -> Value:
    return value if layer.dtype == DataType.FLOAT else rw.op.Cast(value, to=layer.dtype)


def _parameters(grid: Grid) -> tuple[Array, Array]:
    return np.asarray(grid.scale), np.asarray(grid.zero)


def _along(factors: Array, axis: int, rank: int) -> Array:
    return factors if axis == -1 else factors.reshape(1, -1, *[1] * (rank - 2))
