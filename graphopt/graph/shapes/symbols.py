"""The symbols of one model, and the least value that each can take."""

from collections.abc import Iterable, Mapping
from itertools import count

import onnx_ir as ir

from graphopt.graph.shapes.arithmetic import at_least
from graphopt.graph.shapes.facts import Facts
from graphopt.graph.shapes.size import Dim, Size

_PLACEHOLDER_NAMES = {"", "-1", "None", "none", "unknown", "unk", "dynamic", "*"}
_MAX_MINIMUM = 4096

Aliases = Mapping[tuple[str, int], str]
"""For an input and an axis, a symbol of its own, where its name stands for several sizes."""


class Symbols:
    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases
        # The least value of each size of the model's inputs.
        self.minimums: dict[str, int] = {}
        # Sizes that have no formula, but are known to follow from the inputs' sizes alone.
        self.of_sizes: set[str] = set()
        self._numbers = count(1)
        self._unnamed: dict[tuple[ir.Value, int], int] = {}

    def fresh(self) -> Size:
        number = next(self._numbers)
        return Size.symbol(f"?{number}", age=number)

    def owe_nothing_to_data(self, names: Iterable[str]) -> bool:
        return all(name in self.minimums or name in self.of_sizes for name in names)

    def declared(self, value: ir.Value) -> Facts:
        """The facts of an input of the model. Sizes are related only if they share a name."""
        if not isinstance(value.type, ir.TensorType):
            return Facts(container=value.type)
        if value.shape is None:
            return Facts(value.dtype)
        dims = (
            dim if isinstance(dim, int) and dim >= 0 else self._input_size(value, axis, dim)
            for axis, dim in enumerate(value.shape)
        )
        return Facts(value.dtype, tuple(dims))

    def _input_size(self, value: ir.Value, axis: int, dim: int | ir.SymbolicDim) -> Size:
        name, age = declared_name(dim), 0
        if (alias := self._aliases.get((value.name or "", axis))) is not None:
            name, age = alias, 1
        if name is None:
            if (value, axis) not in self._unnamed:
                self._unnamed[value, axis] = next(self._numbers)
            age = self._unnamed[value, axis]
            name = f"?{age}"
        return Size.symbol(name, self.minimums.setdefault(name, 0), age)

    def learn(self, size: Dim, least: int) -> None:
        """Note that the model fails unless `size >= least`."""
        if isinstance(size, int) or at_least(size, least):
            return
        if len(size.terms) == 1 and len(size.terms[0][0]) > 1 and least > 0:
            for atom in size.atoms:
                if atom.low >= 0:
                    self.learn(Size.of(atom), 1)
        elif len(size.symbols) == 1 and size.symbols <= self.minimums.keys():
            (name,) = size.symbols
            for candidate in range(self.minimums[name], _MAX_MINIMUM):
                if _may_reach(size, {name: candidate}, least):
                    self.minimums[name] = candidate
                    return


def _may_reach(size: Size, sizes: dict[str, int], least: int) -> bool:
    try:
        return size.evaluate(sizes) >= least
    except ZeroDivisionError:
        return True


def declared_name(dim: int | ir.SymbolicDim) -> str | None:
    """The name of a declared dimension, unless it is one that exporters give to any size."""
    if isinstance(dim, int) or dim.value is None:
        return None
    return None if dim.value in _PLACEHOLDER_NAMES or dim.value.startswith("?") else dim.value
