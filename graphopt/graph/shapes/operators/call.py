"""What an operator's rule is given, and the table of rules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from graphopt.graph.shapes.facts import (
    MAX_ELEMENTS,
    UNKNOWN,
    Elements,
    Facts,
    Shape,
    holds_sizes,
    is_small,
    static,
)
from graphopt.graph.shapes.size import Dim, Size

T = TypeVar("T")


class Underivable(Exception):
    """The rule lacks a fact that it needs, or the node cannot run."""


def known(fact: T | None) -> T:
    if fact is None:
        raise Underivable
    return fact


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Underivable
    return axis % rank


@dataclass(slots=True)
class Call:
    """A node, with the facts of its inputs. Accessors raise Underivable for a missing fact."""

    node: ir.Node
    inputs: Sequence[Facts | None]
    attributes: Mapping[str, ir.Attr]
    opset: int
    fresh: Callable[[], Size]
    # Pairs (size, least): the node fails unless size >= least.
    requirements: list[tuple[Dim, int]]

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def input(self, index: int) -> Facts:
        return (self.inputs[index] if index < len(self.inputs) else None) or UNKNOWN

    def shape(self, index: int) -> Shape:
        return known(self.input(index).shape)

    def attribute(self, name: str, default: Any = None) -> Any:
        attribute = self.attributes.get(name)
        return default if attribute is None else attribute.value

    def axis(self, rank: int, default: int = 0) -> int:
        return normalize_axis(self.attribute("axis", default), rank)

    def elements(self, index: int) -> Elements | None:
        """The elements of a small tensor, each None if unknown; None for other tensors."""
        facts = self.input(index)
        if facts.elements is not None or not holds_sizes(facts.dtype):
            return facts.elements
        shape = static(facts.shape)
        if shape is None or not is_small(shape):
            return None
        return np.full(shape, None, dtype=object)

    def entries(self, index: int, attribute: str = "") -> list[Dim | None]:
        """A list of sizes, given as an input or, in early opsets, as an attribute."""
        if attribute in self.attributes:
            return list(self.attribute(attribute))
        return list(known(self.elements(index)).flat)

    def ints(self, index: int, attribute: str = "") -> tuple[int, ...] | None:
        """A list of constants as in `entries`, or None if the node does not give it."""
        if attribute not in self.attributes and not self.has(index):
            return None
        return known(static(self.entries(index, attribute)))

    def array(self, index: int) -> npt.NDArray[Any]:
        """A small constant of any type."""
        tensor = known(self.input(index).constant)
        if tensor.size > MAX_ELEMENTS:
            raise Underivable
        return tensor.numpy()

    def require(self, size: Dim, least: int) -> None:
        if isinstance(size, Size):
            self.requirements.append((size, least))

    def result(
        self,
        shape: Iterable[Dim | None] | None,
        elements: Elements | None = None,
        dtype: ir.DataType | None = None,
    ) -> Facts:
        """An output, by default of the first input's type. Each None in `shape` is a new symbol."""
        if dtype is None:
            dtype = self.input(0).dtype
        if shape is None:
            return Facts(dtype)
        dims = tuple(self.fresh() if dim is None else dim for dim in shape)
        if elements is not None and (elements.size > MAX_ELEMENTS or elements.shape != dims):
            elements = None
        return Facts(dtype, dims, elements)


Rule: TypeAlias = Callable[[Call], Facts | Sequence[Facts]]
RULES: dict[tuple[str, str], Rule] = {}


def rule(operators: str, domain: str = "") -> Callable[[Rule], Rule]:
    """Register the rule of the operators named, which are separated by white space."""

    def register(function: Rule) -> Rule:
        RULES.update({(domain, name): function for name in operators.split()})
        return function

    return register
