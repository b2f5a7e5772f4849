"""The symbols of one model, and the least value that each can take."""

from collections.abc import Callable, Hashable
from itertools import count

import onnx_ir as ir

from graphopt.shapes.arithmetic import at_least
from graphopt.shapes.facts import Facts
from graphopt.shapes.size import Dim, Size

_PLACEHOLDER_NAMES = {"", "-1", "None", "none", "unknown", "unk", "dynamic", "*"}
_MAX_MINIMUM = 4096


class Symbols:
    def __init__(self) -> None:
        self.minimums: dict[str, int] = {}
        self._numbers: dict[Hashable, int] = {}

    def source(self, owner: Hashable) -> Callable[[], Size]:
        """A maker of new symbols. Each maker for one `owner` gives the same ones in order."""
        counter = count()

        def fresh() -> Size:
            number = self._numbers.setdefault((owner, next(counter)), len(self._numbers) + 1)
            name = f"?{number}"
            return Size.symbol(name, self.minimums.get(name, 0), age=number)

        return fresh

    def declared(self, value: ir.Value) -> Facts:
        """The facts of an input of the model. Sizes are related only if they share a name."""
        if not isinstance(value.type, ir.TensorType):
            return Facts(container=value.type)
        if value.shape is None:
            return Facts(value.dtype)
        fresh = self.source(value)
        dims: list[Dim] = []
        for dim in value.shape:
            name = declared_name(dim)
            if name is not None:
                dims.append(Size.symbol(name, self.minimums.get(name, 0)))
            else:
                dims.append(dim if isinstance(dim, int) and dim >= 0 else fresh())
        return Facts(value.dtype, tuple(dims))

    def learn(self, size: Dim, least: int) -> None:
        """Note that the model fails unless `size >= least`."""
        if isinstance(size, int) or at_least(size, least):
            return
        if len(size.terms) == 1 and len(size.terms[0][0]) > 1 and least > 0:
            for atom in size.atoms:
                if atom.low >= 0:
                    self.learn(Size.of(atom), 1)
        elif len(size.symbols) == 1:
            (name,) = size.symbols
            for candidate in range(self.minimums.get(name, 0), _MAX_MINIMUM):
                if _may_reach(size, {name: candidate}, least):
                    if candidate:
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
