"""The operators that have a kernel of their own for channels last, and so call for the layout."""

from graphopt import DataType, Decline, Node, Rewriter, Value, op
from graphopt.toolkit import ORT_DOMAIN, operand

from ..common.permutation import Step
from .steps import channels_last_step, to_last

_WITHOUT_KERNEL = ("AveragePool", "ConvTranspose", "InstanceNormalization", "LpPool", "MaxPool")
_SILU = (
    op.Mul("y", op.Sigmoid("y", name="gate"))
    | op.Swish("y", alpha=1.0)
    | op("QuickGelu", domain=ORT_DOMAIN)("y", alpha=1.0)
)


class Kernels:
    """Finds the steps that write those kernels. A weight that they share is permuted once."""

    def __init__(self, rw: Rewriter) -> None:
        self._rw = rw
        self._permuted: dict[Value, Value] = {}

    def step_for(self, node: Node) -> Step | None:
        """None for other operators. Declines with the reason if `node` must stay as it is."""
        if node.domain or self._rw.is_kept(node):
            return None
        if node.op_type in _WITHOUT_KERNEL:
            raise Decline("no public operator does their work with the channels last")
        if node.op_type == "Conv":
            return self._conv(node)
        return _group_norm(self._rw, node) if node.op_type == "GroupNormalization" else None

    def _conv(self, conv: Node) -> Step:
        rw = self._rw
        if rw.options.int8:
            raise Decline("`--int8` cannot quantize NhwcConv")
        _require_allowed(rw, rw.node("NhwcConv", *conv.inputs, domain=ORT_DOMAIN))
        names = ("auto_pad", "dilations", "group", "pads", "strides")
        attributes = {name: rw.attribute(conv, name) for name in names if name in conv.attributes}
        attributes["kernel_shape"] = rw.shape(operand(conv, 1))[2:]

        def draft(x: Value) -> list[Value]:
            weight = self._permuted_weight(operand(conv, 1))
            return [rw.domain(ORT_DOMAIN).NhwcConv(x, weight, *conv.inputs[2:], **attributes)]

        return channels_last_step(rw, [conv], draft)

    def _permuted_weight(self, weight: Value) -> Value:
        earlier = self._permuted.get(weight)
        if earlier is not None and earlier.is_initializer():
            return earlier
        array = self._rw.constant(weight)
        assert array is not None
        self._permuted[weight] = self._rw.value(array.transpose(to_last(array.ndim)))
        return self._permuted[weight]


def _group_norm(rw: Rewriter, norm: Node) -> Step:
    if rw.opset < 21:
        raise Decline("their scale is per group; `--opset 21` changes that")
    _require_allowed(rw, norm)
    rank, channels = rw.rank(operand(norm)), rw.shape(operand(norm, 1))[0]
    silu = _silu_of(rw, norm.outputs[0])
    attributes = {
        "groups": rw.attribute(norm, "num_groups"),
        "epsilon": rw.attribute(norm, "epsilon"),
        "activation": int(bool(silu)),
        "channels_last": 1,
    }

    def normalize(x: Value) -> Value:
        gamma, beta = (_as_float32(rw, operand(norm, position)) for position in (1, 2))
        return rw.domain(ORT_DOMAIN).GroupNorm(x, gamma, beta, **attributes)

    def draft(x: Value) -> list[Value]:
        """The kernel takes four axes, but treats all positions alike."""
        if rank > 4:
            assert isinstance(channels, int)
            lowered = rw.op.Reshape(x, [0, 0, -1, channels])
            return [rw.op.Reshape(normalize(lowered), rw.op.Shape(x))]
        if added := list(range(1, 5 - rank)):
            return [rw.op.Squeeze(normalize(rw.op.Unsqueeze(x, axes=added)), axes=added)]
        return [normalize(x)]

    return channels_last_step(rw, [norm, *silu], draft)


def _silu_of(rw: Rewriter, y: Value) -> list[Node]:
    """The nodes that compute y * sigmoid(y), if nothing else needs `y` or the sigmoid."""
    for last in y.consumers():
        found = rw.match(_SILU, last.outputs[0])
        if found is None or found["y"] is not y or y.is_graph_output():
            continue
        gate = found["gate"]
        nodes = [last] if gate is None else [gate, last]
        is_private = gate is None or rw.sole_consumer(gate.outputs[0]) is last
        if is_private and set(y.consumers()) == set(nodes) and not any(map(rw.is_kept, nodes)):
            return nodes
    return []


def _as_float32(rw: Rewriter, value: Value) -> Value:
    if rw.dtype(value) == DataType.FLOAT:
        return value
    array = rw.constant(value)
    return rw.op.Cast(value, to=DataType.FLOAT) if array is None else rw.value(array.astype("f4"))


def _require_allowed(rw: Rewriter, node: Node) -> None:
    if reason := rw.target.objection(rw, node):
        raise Decline(reason)
