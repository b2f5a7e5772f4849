"""The fewest steps that compute a set of sizes, worked out before any node is drafted."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt import DataType, Dim, Rewriter, Size, Value
from graphopt.toolkit import static

from .survey import Axis, Element, Formula, Survey

# An int64 constant of rank 0 or 1.
Constant = int | tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Step:
    op_type: str
    inputs: tuple[Step | Value | Constant, ...]
    keywords: tuple[tuple[str, Constant], ...]


Operand = Step | Value | Constant


class Plan:
    """Steps in an order in which they can run. No step occurs twice.

    With `whole_shapes`, sizes are read in runs from the tensors that have them; without, each is
    read alone and they are joined as needed. Which is shorter depends on the graph.
    """

    def __init__(self, rw: Rewriter, found: Survey, *, whole_shapes: bool) -> None:
        self._rw, self._found, self._whole_shapes = rw, found, whole_shapes
        self._steps: dict[object, Step] = {}
        self._vectors: dict[tuple[Dim, ...], Operand] = {}
        self._scalars: dict[Size, Operand] = {}
        self.results = {value: self._result(value) for value in found.results}

    @property
    def steps(self) -> list[Step]:
        return list(self._steps.values())

    def draft(self) -> dict[Value, Value]:
        """Draft the steps, and return the value that replaces each result."""
        drafted: dict[Step, Value] = {}

        def value_of(operand: Operand) -> Value:
            if isinstance(operand, Step):
                return drafted[operand]
            return (
                operand
                if isinstance(operand, Value)
                else self._rw.value(np.array(operand, np.int64))
            )

        for step in self.steps:
            keywords: dict[str, Any] = dict(step.keywords)
            node = self._rw.node(step.op_type, *map(value_of, step.inputs), **keywords)
            drafted[step] = node.outputs[0]
        return {old: value_of(new) for old, new in self.results.items()}

    def _step(self, op_type: str, *inputs: Operand, **keywords: Constant) -> Step:
        key = op_type, inputs, tuple(keywords.items())
        return self._steps.setdefault(key, Step(*key))

    def _result(self, value: Value) -> Operand:
        items, shape = self._rw.shapes.contents(value) or (), self._rw.shape(value)
        if not shape:
            result = self._scalar(items[0])
        else:
            result = self._vector(items, before=self._found.places[value])
        if len(shape) > 1:
            result = self._step("Reshape", result, static(shape) or ())
        dtype = self._rw.dtype(value)
        return result if dtype == DataType.INT64 else self._step("Cast", result, to=int(dtype))

    def _vector(self, items: tuple[Dim, ...], before: int = 0) -> Operand:
        if (numbers := static(items)) is not None:
            return numbers
        if items not in self._vectors:
            self._vectors[items] = self._new_vector(items, before)
        return self._vectors[items]

    def _new_vector(self, items: tuple[Dim, ...], before: int) -> Operand:
        tensor = self._found.tensors.get(items)
        if tensor is not None and self._whole_shapes and self._found.places[tensor] < before:
            return self._step("Shape", tensor)
        first = next(item for item in items if isinstance(item, Size))
        origin = self._found.origins[first]
        if isinstance(origin, Axis) and set(items) <= set(shape := self._rw.shape(origin.tensor)):
            return self._axes(origin.tensor, items, shape)
        if isinstance(origin, Element) and self._rw.shapes.contents(origin.holder) == items:
            return self._flat(origin.holder)
        if len(items) > 1:
            return self._step("Concat", *map(self._vector, self._pieces(items)), axis=0)
        if first in self._scalars:
            return self._step("Unsqueeze", self._scalars[first], axes=(0,))
        if isinstance(origin, Formula):
            return self._step(origin.op_type, *(self._vector((item,)) for item in origin.operands))
        return self._step("Gather", self._flat(origin[0]), (origin[1],))

    def _pieces(self, items: tuple[Dim, ...]) -> list[tuple[Dim, ...]]:
        """Runs of constants, and of sizes that come from one tensor."""

        def source(item: Dim) -> object:
            if isinstance(item, int):
                return None
            origin = self._found.origins[item]
            return origin.tensor if isinstance(origin, Axis) and self._whole_shapes else item

        pieces: list[tuple[Dim, ...]] = []
        for key, group in itertools.groupby(items, source):
            run = tuple(group)
            is_ready = all((item,) in self._vectors for item in run)
            is_split = isinstance(key, Size) or (key is not None and is_ready)
            pieces += [(item,) for item in run] if is_split else [run]
        return pieces

    def _axes(self, tensor: Value, items: tuple[Dim, ...], shape: tuple[Dim, ...]) -> Operand:
        """Lengths of `tensor`, in any order."""
        if items == shape:
            return self._step("Shape", tensor)
        if self._rw.opset >= 15:
            for start in range(len(shape)):
                if shape[start : start + len(items)] == items:
                    return self._step("Shape", tensor, start=start, end=start + len(items))
        return self._step("Gather", self._step("Shape", tensor), tuple(map(shape.index, items)))

    def _scalar(self, item: Dim) -> Operand:
        if isinstance(item, int):
            return item
        if item not in self._scalars:
            self._scalars[item] = self._new_scalar(item)
        return self._scalars[item]

    def _new_scalar(self, size: Size) -> Operand:
        origin = self._found.origins[size]
        if isinstance(origin, Element) and not self._rw.shape(origin.holder):
            return self._as_int64(origin.holder)
        if (size,) in self._vectors or (isinstance(origin, Axis) and not self._whole_shapes):
            return self._step("Squeeze", self._vector((size,)), axes=(0,))
        if isinstance(origin, Formula):
            return self._step(origin.op_type, *map(self._scalar, origin.operands))
        if isinstance(origin, Axis):
            return self._step("Gather", self._step("Shape", origin.tensor), origin.axis)
        return self._step("Gather", self._flat(origin.holder), origin.position)

    def _flat(self, holder: Value) -> Operand:
        result = self._as_int64(holder)
        return result if self._rw.rank(holder) == 1 else self._step("Reshape", result, (-1,))

    def _as_int64(self, holder: Value) -> Operand:
        if self._rw.dtype(holder) == DataType.INT64:
            return holder
        return self._step("Cast", holder, to=int(DataType.INT64))
