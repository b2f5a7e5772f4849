"""Which axes of a node's operands are which axes of its results, and how it works along each."""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphopt.graph.reader import Reader


class Way(enum.IntEnum):
    """What one place of a result is computed from, along an axis."""

    PLACEWISE = 0  # the same place of the operands, in the same way at every place
    WINDOW = 1  # the places around it, or one at an offset
    ACROSS = 2  # any of them


@dataclass(eq=False, slots=True)
class Axis:
    """One axis of a node, which several operands and results may have.

    group: axes with the same number may trade places. One without has to stay where it is.
    """

    way: Way = Way.ACROSS
    group: int | None = None


Axes = tuple[Axis, ...]


@dataclass(frozen=True)
class Crossing:
    """The axes of the results, and those of the inputs by position. Other inputs are settings.

    broadcast: the inputs that may lack leading axes, or have one place for all.
    named: the attributes, or inputs by name, that hold axes of the first input, and those axes.
    listed: the one that has entries for each axis in turn.
    is_sized: whether a setting states lengths, which holds the node to them.
    channels: the axis that the operator takes for an image's channels.
    captured: the axes of the outer values that a body reads.
    """

    inputs: Mapping[int, Axes]
    outputs: Sequence[Axes]
    broadcast: Collection[int] = ()
    named: Mapping[str, Sequence[int]] = field(default_factory=dict)
    listed: str | None = None
    is_sized: bool = False
    channels: Axis | None = None
    captured: Mapping[ir.Value, Axes] = field(default_factory=dict)

    @property
    def is_elementwise(self) -> bool:
        """Whether the node works place by place on all axes, in whatever order they come."""
        axes = (axis for each in (*self.inputs.values(), *self.outputs) for axis in each)
        is_free = all(axis.way is Way.PLACEWISE and axis.group is not None for axis in axes)
        return is_free and not (self.named or self.listed)

    def operands(self, node: ir.Node) -> list[tuple[ir.Value, Axes]]:
        given = ((node.inputs[position], axes) for position, axes in self.inputs.items())
        return [*((value, axes) for value, axes in given if value), *self.captured.items()]

    def results(self, node: ir.Node) -> list[tuple[ir.Value, Axes]]:
        return list(zip(node.outputs, self.outputs, strict=False))

    def along(self, axis: Axis) -> dict[int, int]:
        """The positions of the inputs that have `axis`, and where each has it."""
        return {at: axes.index(axis) for at, axes in self.inputs.items() if axis in axes}

    def renamed(self, order: Sequence[Axis]) -> dict[str, int | list[int]]:
        """The `named` settings that change if the first input comes with the axes `order`."""
        changes: dict[str, int | list[int]] = {}
        for name, places in self.named.items():
            axes = [axis for place in places if (axis := self.inputs[0][place]) in order]
            moved = [order.index(axis) for axis in axes]
            if moved == list(places) and len(order) == len(self.inputs[0]):
                continue
            is_a_set = all(axis.way is Way.ACROSS for axis in axes)
            changes[name] = min(moved) if name == "axis" else sorted(moved) if is_a_set else moved
        return changes


def from_equation(
    rw: Reader,
    node: ir.Node,
    equation: str,
    *,
    window: str = "",
    across: str = "",
    broadcast: Collection[int] = (),
    is_free: bool = False,
) -> Crossing:
    """A crossing as einsum would write it. `c` stands for the channels of an image.

    The node works across the axes that no result has, and those that an operand's letters leave
    over. On the others it works place by place, unless they are in `window` or `across`.
    is_free: whether the axes of "..." may come in any order.
    """
    given, _, returned = equation.replace("...", ".").partition("->")
    terms = {
        at: (term, rw.rank(value))
        for at, (term, value) in enumerate(zip(given.split(","), node.inputs, strict=False))
        if term and value
    }
    others = max([0, *(rank - len(term) + 1 for term, rank in terms.values() if "." in term)])

    def way(letter: str) -> Way:
        if letter in across or letter not in returned:
            return Way.ACROSS
        return Way.WINDOW if letter in window else Way.PLACEWISE

    axes = {letter: [Axis(way(letter))] for letter in given + returned}
    axes["."] = [Axis(way("."), 0 if is_free else None) for _ in range(others)]

    def axes_in(term: str) -> Axes:
        return tuple(axis for letter in term for axis in axes[letter])

    inputs = {at: fitted(axes_in(term), rank) for at, (term, rank) in terms.items()}
    outputs = [axes_in(term) for term in returned.split(",")]
    channels = axes["c"][0] if "c" in axes else None
    return Crossing(inputs, outputs, broadcast, channels=channels)


def fitted(axes: Axes, rank: int) -> Axes:
    """The last `rank` of `axes`, as in broadcasting, or all of them and unrelated ones."""
    return (*axes[max(len(axes) - rank, 0) :], *(Axis() for _ in range(rank - len(axes))))
