"""Permutations of axes, and how a node works on operands whose axes are permuted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from graphopt import Decline, Node, Rewriter, Value
from graphopt.toolkit import Crossing, IndexMap, operand, perm_of

Perm: TypeAlias = tuple[int, ...]
Item = TypeVar("Item")


def permute(items: Sequence[Item], perm: Perm) -> tuple[Item, ...]:
    """Reorder one item per axis. `permute(first, second)` is two Transposes in one."""
    return tuple(items[axis] for axis in perm)


def inverse(perm: Perm) -> Perm:
    return tuple(perm.index(axis) for axis in range(len(perm)))


def is_identity(perm: Perm) -> bool:
    return perm == tuple(range(len(perm)))


def is_quick(perm: Perm) -> bool:
    """Whether ONNX Runtime has a fast path for it: the last axis stays, or only one axis moves."""
    others = ([axis for axis in perm if axis != moved] for moved in perm)
    return perm[-1:] == (len(perm) - 1,) or any(rest == sorted(rest) for rest in others)


def undone(rw: Rewriter, node: Node, view: IndexMap) -> IndexMap:
    """The map of the input of a view or a Transpose, given that of its output."""
    if node.op_type == "Transpose":
        return view.transposed(inverse(perm_of(rw, node)))
    return view.reshaped(rw.shape(operand(node)))


@dataclass(frozen=True, eq=False)
class Step:
    """A way to compute the outputs of the last of `nodes` on permuted axes.

    draft: takes `Transpose(x, perm)` for each input x of the first node at the positions `data`,
        and gives `Transpose(y, outgoing)` for each output y. An input may have to broadcast.
    long_sum: whether it adds so many terms in another order that the rounding may show.
    """

    nodes: Sequence[Node]
    draft: Callable[..., Sequence[Value]]
    perm: Perm
    outgoing: Perm
    data: Sequence[int] = (0,)
    long_sum: bool = False

    @property
    def inputs(self) -> list[Value]:
        return [operand(self.nodes[0], position) for position in self.data]

    @property
    def outputs(self) -> Sequence[Value]:
        return self.nodes[-1].outputs

    @property
    def ports(self) -> list[tuple[Value, Perm]]:
        return [*((x, self.perm) for x in self.inputs), *((y, self.outgoing) for y in self.outputs)]


def step_through(rw: Rewriter, node: Node, crossing: Crossing, perm: Perm) -> Step | None:
    """The same operator with other settings, if it can take its axes in the order `perm`."""
    leading = (own for at, own in crossing.inputs.items() if at == 0 or at in crossing.broadcast)
    if len(axes := max(leading, key=len, default=())) != len(perm):
        return None
    order = permute(axes, perm)
    moved = {old: new for old, new in zip(axes, order, strict=True) if old is not new}
    if any(old.group is None or old.group != new.group for old, new in moved.items()):
        return None
    data = [
        at
        for at, own in crossing.inputs.items()
        if not moved.keys().isdisjoint(own)
        and (at not in crossing.broadcast or set(rw.shape(operand(node, at))) != {1})
    ]
    changes: dict[str, Any] = dict(crossing.renamed(order))
    if crossing.listed:
        try:
            entries = rw.attribute(node, crossing.listed)
        except Decline:
            return None
        starts = range(0, len(entries), len(perm))
        changes[crossing.listed] = [entries[start + axis] for start in starts for axis in perm]

    def draft(*permuted: Value) -> Sequence[Value]:
        given = dict(zip(data, permuted, strict=True))
        inputs = [given.get(position, value) for position, value in enumerate(node.inputs)]
        return rw.copy(node, *inputs, **changes).outputs

    # Axes that the node adds stay where they are, unless they take the place of another.
    result = crossing.outputs[0]
    kept = (result.index(axis) for axis in order if axis in result)
    outgoing = tuple(next(kept) if axis in axes else at for at, axis in enumerate(result))
    outgoing = perm if len(result) == len(perm) else outgoing
    return Step([node], draft, perm, outgoing, data) if data else None


def transposed(rw: Rewriter, value: Value, perm: Perm) -> Value:
    return value if is_identity(perm) else rw.op.Transpose(value, perm=perm)
