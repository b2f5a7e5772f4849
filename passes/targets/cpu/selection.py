"""A Gather or Slice moved above the work whose results it throws away.

A classifier reads one token of its last layer, so that layer's feed-forward part, and all of its
attention but the keys and values, is needed for this token only.
"""

from collections.abc import Callable, Sequence

from graphopt import Decline, Node, Pass, Phase, Replacement, Rewriter, Value, at_least, op, rule
from graphopt.toolkit import BROADCASTING, UNARY

from ...common.axes import axis_of, operand, sliced_axes

_NORMS = ("LayerNormalization", "RMSNormalization")
_COSTLY = ("MatMul", "Attention")

# The nodes that can work on the selection alone, consumers first, each with the positions of the
# inputs to select from.
Cone = dict[Node, list[int]]


@rule(op.Gather("x", "indices", name="gather"))
def hoist_gather(rw: Rewriter, x: Value, indices: Value, gather: Node) -> Replacement:
    index = rw.tensor(indices)
    if index is None or index.size != 1 or len(index.shape) > 1:
        return None
    axis = axis_of(rw, gather) - rw.rank(x)
    if rw.shape(x)[axis] == 1:
        return None
    position = index.numpy().reshape(1)
    cone = _cone(rw, gather, axis)
    selected = _redraft(rw, cone, lambda v: rw.op.Gather(v, position, axis=rw.rank(v) + axis))[x]
    return selected if len(index.shape) else rw.op.Squeeze(selected, axes=[rw.rank(x) + axis])


@rule(op.Slice("x", ..., name="cut"))
def hoist_slice(rw: Rewriter, x: Value, cut: Node) -> Replacement:
    if len(axes := sliced_axes(rw, cut)) != 1:
        return None
    axis = axes[0] - rw.rank(x)
    # Another operator may refuse an empty tensor, so the slice must be known not to be one.
    kept = rw.shape(cut.outputs[0])[axis]
    bounds = {name: rw.attribute(cut, name) for name in ("starts", "ends", "steps")}
    if kept == rw.shape(x)[axis] or not (at_least(kept, 1) or _takes_an_end(**bounds)):
        return None
    cone = _cone(rw, cut, axis)
    return _redraft(rw, cone, lambda v: rw.op.Slice(v, axes=[rw.rank(v) + axis], **bounds))[x]


def _takes_an_end(starts: tuple[int], ends: tuple[int], steps: tuple[int] | None) -> bool:
    """Whether the slice is [:n] or [-n:], which is empty only if its input is."""
    forwards = steps is None or steps[0] > 0
    return forwards and (starts[0] == 0 < ends[0] or (starts[0] < 0 and ends[0] >= 2**31 - 1))


def _cone(rw: Rewriter, selector: Node, axis: int) -> Cone:
    """The nodes that only `selector` depends on, place by place along `axis` (from the back)."""
    selected_uses = {(selector, 0)}
    cone: Cone = {}
    waiting = [operand(selector)]
    while waiting:
        value = waiting.pop()
        if value.is_graph_output() or not selected_uses.issuperset(value.uses()):
            continue
        node = rw.producer(value)
        if node is None or node in cone or node.graph is not rw.graph:
            continue
        if (positions := _inputs_along(rw, node, axis)) is not None:
            cone[node] = positions
            selected_uses.update((node, position) for position in positions)
            waiting += [operand(node, position) for position in positions]
    if not any(node.op_type in _COSTLY for node in cone):
        raise Decline("no matrix product would shrink")
    return cone


def _inputs_along(rw: Rewriter, node: Node, axis: int) -> list[int] | None:
    """The inputs that run along `axis` with the output, or None if the node mixes its places."""
    shapes = {at: rw.shapes.shape(value) for at, value in enumerate(node.inputs) if value}
    output = rw.shapes.shape(node.outputs[0])
    if output is None or any(extra.name for extra in node.outputs[1:]):
        return None
    if (candidates := _placewise_inputs(rw, node, axis, len(output))) is None:
        return None
    positions = []
    for position in filter(shapes.__contains__, candidates):
        if (shape := shapes[position]) is None:
            return None
        if len(shape) >= -axis and shape[axis] == output[axis]:
            positions.append(position)
        elif len(shape) >= -axis and shape[axis] != 1:
            return None
    return positions


def _placewise_inputs(rw: Rewriter, node: Node, axis: int, rank: int) -> Sequence[int] | None:
    if node.op_type in UNARY:
        return [0]
    if node.op_type in BROADCASTING:
        return range(len(node.inputs))
    if node.op_type in _NORMS and rank + axis < rw.attribute(node, "axis") % rank:
        return range(len(node.inputs))
    if node.op_type == "MatMul" and axis < -1:
        return [0] if len(rw.shapes.shape(operand(node, 1)) or ()) == 2 else None
    if node.op_type == "Attention" and axis == -2 and not rw.attribute(node, "is_causal"):
        query, mask = 0, 3
        return None if any(node.inputs[mask + 1 :]) else [query, mask]
    return None


def _redraft(rw: Rewriter, cone: Cone, select: Callable[[Value], Value]) -> dict[Value, Value]:
    """Draft the cone on selections of what it reads, and map its values to their selections."""
    selected: dict[Value, Value] = {}
    for node, positions in reversed(cone.items()):
        inputs = list(node.inputs)
        for position in positions:
            value = operand(node, position)
            if value not in selected:
                selected[value] = select(value)
            inputs[position] = selected[value]
        selected[node.outputs[0]] = rw.copy(node, *inputs).outputs[0]
    return selected


HOIST_SELECTION = Pass(
    "hoist-selection",
    [hoist_gather, hoist_slice],
    description="Move a Gather or Slice of tokens above the layers that work token by token",
    phase=Phase.LAYOUT,
)
