"""Operators with constant weights, which can take over a scale or shift for each channel."""

import numpy as np

from graphopt import Array, Decline, Node, Rewriter, Value
from graphopt.toolkit import FLOATS, operand, optional_operand

from .affine import Affine, require_no_cancellation, stored


class Linear:
    """A node that multiplies by its second input, a constant, and adds its third.

    axis: where the channels are, counted from the end.
    layout: the weight's shape as groups, two axes of channels within a group, and the kernel.
    outputs_first: whether the first of those two axes is that of the outputs.
    takes_shifted_input: whether every weight meets data, so that a shift adds the same everywhere.
    gain, bias_gain: further factors of the product and of the bias.
    """

    axis = -1
    layout: tuple[int, int, int, int]
    outputs_first = takes_shifted_input = True
    gain = bias_gain = 1.0

    def __init__(self, rw: Rewriter, node: Node) -> None:
        self.rw, self.node = rw, node
        self.x, self.weight = operand(node), operand(node, 1)
        self.bias = optional_operand(node, 2)
        if (tensor := rw.tensor(self.weight)) is None or not tensor.size:
            raise Decline("the weight is not constant")
        if tensor.dtype not in FLOATS:
            raise Decline("the weight is not float16, float or double")
        self.tensor, self.shape = tensor, tensor.shape.numpy()

    def with_outputs(self, step: Affine, scaled: Value | None = None) -> Value:
        """Draft `step(self)` as one node. `scaled` is its new weight, if already drafted."""
        weight = scaled or (self.scaled_outputs(step) if step.scales else self.weight)
        step = self._per_output(step)
        if not (step.shifts or self.bias):
            return self._draft(self.x, weight, None)
        earlier = self._bias() * step.scale
        bias = earlier + step.shift
        # Shifts that cancel may be there to round, as in (x + 2**23) - 2**23. A mean is not.
        if step.node.op_type != "BatchNormalization":
            require_no_cancellation(np.maximum(abs(earlier) - 2 * abs(bias), 0), self.tensor.dtype)
        return self._draft(self.x, weight, bias)

    def with_inputs(self, step: Affine) -> Value:
        """Draft `self(step(x))` as one node."""
        groups, _, inputs = self._channels()
        step = self._per_channel(step, groups * inputs, step.x)
        weight = self._scaled(step.scale, not self.outputs_first) if step.scales else self.weight
        if not step.shifts:
            return self._draft(step.x, weight, None)
        if not self.takes_shifted_input:
            raise Decline("the shift would also reach the padding")
        summed = self.tensor.numpy().reshape(self.layout).sum(axis=3, dtype=np.float64)
        matrices = summed if self.outputs_first else summed.swapaxes(1, 2)
        shift = step.shift.reshape(groups, inputs, 1)
        for amount in (shift, self.gain * np.sqrt(matrices**2 @ shift**2)):
            require_no_cancellation(amount, self.tensor.dtype)
        response = (matrices @ shift).ravel()
        return self._draft(step.x, weight, self._bias() + self.gain * response)

    def scaled_outputs(self, step: Affine) -> Array:
        """The weight, with the scale of a step that follows."""
        return self._scaled(self._per_output(step).scale, self.outputs_first)

    def _per_output(self, step: Affine) -> Affine:
        groups, outputs, _ = self._channels()
        return self._per_channel(step, groups * outputs, self.node.outputs[0])

    def _channels(self) -> tuple[int, int, int]:
        groups, first, second, _ = self.layout
        return (groups, first, second) if self.outputs_first else (groups, second, first)

    def _per_channel(self, step: Affine, count: int, value: Value) -> Affine:
        rank = max(step.scale.ndim, step.shift.ndim)
        if rank > -self.axis and rank > self.rw.rank(value):
            raise Decline("the constant adds axes")
        varies = max(step.scale.size, step.shift.size) > 1
        if varies and value is step.x and self.rw.shape(value)[self.axis :][:1] != (count,):
            raise Decline("the constant may add channels")
        return step.along(self.axis, count)

    def _scaled(self, scale: Array, first_axis: bool) -> Array:
        groups = self.layout[0]
        factors = scale.reshape((groups, -1, 1, 1) if first_axis else (groups, 1, -1, 1))
        weight = self.tensor.numpy().reshape(self.layout)
        with np.errstate(all="ignore"):
            scaled = weight * factors.astype(np.result_type(weight, np.float32))
        return stored(scaled, self.tensor.dtype).reshape(self.shape)

    def _bias(self) -> Array:
        if self.bias is None:
            return np.zeros(())
        if (bias := self.rw.constant(self.bias)) is None:
            raise Decline("the bias is not constant")
        return bias.astype(np.float64) * self.bias_gain

    def _stored_bias(self, bias: Array) -> Array:
        if (
            self.bias is not None
            and bias.size > max(self.shape)
            and bias.shape != self.rw.shape(self.bias)
        ):
            raise Decline("the bias would grow")
        return stored(bias, self.tensor.dtype)

    def _draft(self, x: Value, weight: Value | Array, bias: Array | None) -> Value:
        """Draft the node anew. A `bias` of None leaves that as it is."""
        added = [] if bias is None else [self._stored_bias(bias)]
        return self.rw.copy(self.node, x, weight, *added).outputs[0]


class _Conv(Linear):
    def __init__(self, rw: Rewriter, node: Node) -> None:
        super().__init__(rw, node)
        self.axis, groups = 1 - len(self.shape), rw.attribute(node, "group")
        self.layout = groups, self.shape[0] // groups, self.shape[1], -1
        if node.op_type == "ConvTranspose":
            self.outputs_first = self.takes_shifted_input = False
        elif rw.attribute(node, "auto_pad").startswith("SAME"):
            self.takes_shifted_input = set(self.shape[2:]) == {1}
        else:
            self.takes_shifted_input = not any(rw.attribute(node, "pads", ()))


class _MatMul(Linear):
    def __init__(self, rw: Rewriter, node: Node) -> None:
        super().__init__(rw, node)
        if len(self.shape) != 2:
            raise Decline("the weight is not a matrix")
        self.layout, self.outputs_first = (1, self.shape[0], self.shape[1], 1), False

    def _draft(self, x: Value, weight: Value | Array, bias: Array | None) -> Value:
        if bias is None:
            return self.rw.op.MatMul(x, weight)
        if self.rw.rank(x) != 2:
            raise Decline("only a product of matrices has a form with a bias")
        return self.rw.op.Gemm(x, weight, self._stored_bias(bias))


class _Gemm(_MatMul):
    def __init__(self, rw: Rewriter, node: Node) -> None:
        super().__init__(rw, node)
        self.outputs_first = bool(rw.attribute(node, "transB"))
        self.gain, self.bias_gain = rw.attribute(node, "alpha"), rw.attribute(node, "beta")

    def with_inputs(self, step: Affine) -> Value:
        if self.rw.attribute(self.node, "transA") and not step.is_scalar(self.rw):
            raise Decline("the channels of the input are its rows")
        if self.rw.rank(step.x) != 2:
            raise Decline("the constant adds axes")
        return super().with_inputs(step)

    def _draft(self, x: Value, weight: Value | Array, bias: Array | None) -> Value:
        if bias is None:
            return self.rw.copy(self.node, x, weight).outputs[0]
        added = self._stored_bias(bias)
        return self.rw.copy(self.node, x, weight, added, beta=None).outputs[0]


class _Normalization(Linear):
    """Its weight is a scale for each channel, applied after the statistics are taken."""

    def __init__(self, rw: Rewriter, node: Node) -> None:
        super().__init__(rw, node)
        if node.op_type in ("InstanceNormalization", "GroupNormalization"):
            self.axis = 1 - rw.rank(self.x)
        if self.shape != (rw.shape(self.x)[self.axis],) or any(v.name for v in node.outputs[1:]):
            raise Decline("its scale is not one number for each channel")
        if self.bias is not None and rw.shape(self.bias) != self.shape:
            raise Decline("its bias is not one number for each channel")
        self.layout = self.shape[0], 1, 1, 1

    def with_outputs(self, step: Affine, scaled: Value | None = None) -> Value:
        if step.shifts and self.node.op_type == "RMSNormalization":
            raise Decline("RMSNormalization has no bias")
        if self.node.op_type == "InstanceNormalization" and (step.shifts or self._bias().any()):
            raise Decline("its kernel loses a bias to rounding where a channel is constant")
        return super().with_outputs(step, scaled)


_KINDS: dict[str, type[Linear]] = {
    "Conv": _Conv,
    "ConvTranspose": _Conv,
    "Gemm": _Gemm,
    "MatMul": _MatMul,
    "GroupNormalization": _Normalization,
    "InstanceNormalization": _Normalization,
    "LayerNormalization": _Normalization,
    "RMSNormalization": _Normalization,
}
WEIGHTED = tuple(_KINDS)


def linear_of(rw: Rewriter, node: Node) -> Linear:
    """`node` is one of `WEIGHTED`. Declines if its weight is not constant."""
    return _KINDS[node.op_type](rw, node)
