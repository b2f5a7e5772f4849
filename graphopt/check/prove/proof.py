"""Proving a rewrite for all sizes and values, where it only moves data or computes sizes.

Each value gets a normal form: a source seen through an index map, or an elementwise operator on
such forms. Equal forms are equal tensors. Any other operator is a source of its own, which is the
same wherever it has the same operands. Nothing that the rule says of itself is used.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphopt.check.execute.context import is_plain
from graphopt.check.prove.folds import is_fold, is_regrouping
from graphopt.check.prove.moves import MOVERS, broadcast, require, require_concat, require_sizes_run
from graphopt.files.walk import bodies
from graphopt.graph.change import Change
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import has_references, is_deterministic, upstream
from graphopt.graph.decline import Decline
from graphopt.graph.index_map import IndexMap
from graphopt.graph.operators import COMMUTATIVE, ELEMENTWISE
from graphopt.graph.reader import Reader
from graphopt.graph.shapes import Shapes
from graphopt.graph.value_table import Data, ValueTable

_DEEPEST = 12
_SIZE_TYPES = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)
# On integers these fail for some values, which may be ones that the old side left out.
_PARTIAL = ("Div", "Mod", "Pow")
_NEUTRAL, _LARGEST_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}, 1 << 16


class _Seen(NamedTuple):
    source: int
    view: IndexMap | None


class _Mapped(NamedTuple):
    operator: Hashable
    operands: tuple[int, ...]
    commutes: bool
    depth: int


def is_proved(change: Change, model: ir.Model, shapes: Shapes) -> bool:
    """Whether the new values equal the old ones, and can be computed wherever those can."""
    read = Reader(model, shapes)
    proofs: list[Callable[[], bool]] = [_Proof(change, model, shapes).holds]
    for proof in proofs + [partial(each, change, read) for each in (is_fold, is_regrouping)]:
        with suppress(Decline, LookupError, TypeError, ValueError):  # or else a malformed node
            if proof():
                return True
    return False


class _Proof:
    def __init__(self, change: Change, model: ir.Model, shapes: Shapes) -> None:
        self._change, self._read = change, Reader(model, shapes)
        self._table = ValueTable(model.opset_imports)
        self._number, self._terms = self._table.intern, self._table.keys
        self._forms: dict[ir.Value, int] = {}
        self._results: dict[Hashable, list[int]] = {}
        self._parts: dict[int, tuple[int, list[int]]] = {}
        self._tensors: dict[int, ir.TensorProtocol] = {}
        self._regroupings: set[Hashable] = set()

    def holds(self) -> bool:
        change = self._change
        inside = {*change.seen, *change.removed, *(value.producer() for value in change.replace)}

        def enter(value: ir.Value) -> bool:
            return value.producer() in inside and constant_tensor(value) is None

        if change.downstream or any(map(bodies, change.added)):
            return False
        reached = [*change.replace, *change.replace.values()]
        reached += [value for node in change.added for value in node.inputs if value]
        for node in upstream(reached, enter)[0]:
            self._learn(node)
        for node in change.added:
            self._learn(node)
        return all(self._are_equal(old, new) for old, new in change.replace.items())

    def _are_equal(self, old: ir.Value, new: ir.Value) -> bool:
        a, b = self._form(old), self._form(new)
        return a == b or self._written_out(a) == self._written_out(b)

    def _source(self, key: Hashable, value: ir.Value) -> int:
        shape = self._read.shapes.shape(value)
        return self._number(_Seen(self._number(key), None if shape is None else IndexMap.of(shape)))

    def _form(self, value: ir.Value) -> int:
        if value not in self._forms:
            key = self._sizes(value)
            if key is None and (tensor := constant_tensor(value)) is not None:
                key = self._constant(tensor)
            self._forms[value] = self._source(value if key is None else key, value)
        return self._forms[value]

    def _sizes(self, value: ir.Value) -> Hashable | None:
        dtype, contents = self._read.shapes.dtype(value), self._read.shapes.contents(value)
        return (dtype, contents) if contents is not None and dtype in _SIZE_TYPES else None

    def _constant(self, tensor: ir.TensorProtocol) -> Hashable | None:
        if not is_plain(tensor.dtype) or tensor.dtype.bitwidth < 8:
            return None
        key = Data(tensor)
        self._tensors[self._number(key)] = tensor
        return key

    def _learn(self, node: ir.Node) -> None:
        """Give the outputs their forms. A node of the model runs, but a draft must be shown to."""
        is_draft, is_of_sizes = node.graph is None, all(map(self._sizes, node.outputs))
        if not is_deterministic(node) or has_references(node) or bodies(node):
            require(not is_draft)
            return
        operands = tuple(None if value is None else self._form(value) for value in node.inputs)
        key = self._table.operator(node), _in_order(node.op_type in COMMUTATIVE, operands)
        if key not in self._results:
            forms = None
            with suppress(Decline):
                if is_of_sizes and (not is_draft or require_sizes_run(self._read, node)):
                    forms = []
                else:
                    forms = self._understood(node, is_draft)
            require(forms is not None or not is_draft)
            if is_of_sizes:
                forms = list(map(self._form, node.outputs))
            self._results[key] = forms or [
                self._source((key, at), value) for at, value in enumerate(node.outputs)
            ]
        self._forms.update(zip(node.outputs, self._results[key], strict=True))

    def _understood(self, node: ir.Node, is_draft: bool) -> list[int]:
        read, (x, *_), result = self._read, node.inputs or [None], node.outputs[0]
        require(x is not None)
        assert x is not None
        if node.op_type in ("Cast", "CastLike") and read.dtype(x) == read.dtype(result):
            require(read.dtype(x).bitwidth > 8 or not read.dtype(x).is_floating_point())
            return [self._form(x)]
        if node.op_type == "Identity" or (node.op_type == "Concat" and len(node.inputs) == 1):
            return [self._form(x)]
        if node.op_type == "Concat":
            return [self._joined(node, is_draft)]
        if node.op_type in ELEMENTWISE or node.op_type == "CastLike":
            return [self._elementwise(node)]
        require(node.op_type in MOVERS)
        regrouping = math.prod(read.shape(x)), read.shape(result)
        if not is_draft and node.op_type in ("Reshape", "Squeeze"):
            self._regroupings.add(regrouping)
        moves = MOVERS[node.op_type](read, node, x, is_draft, regrouping in self._regroupings)
        return [self._moved(self._form(x), move) for move in moves]

    def _elementwise(self, node: ir.Node) -> int:
        read, result = self._read, node.outputs[0]
        operator, inputs = self._table.operator(node), [v for v in node.inputs if v is not None]
        if node.op_type in ("Cast", "CastLike") and node.attributes.keys() <= {"to"}:
            operator, inputs = ("Cast", read.dtype(result)), inputs[:1]
        require(is_plain(read.dtype(inputs[0])) and "broadcast" not in node.attributes)
        require(node.op_type not in _PARTIAL or read.dtype(inputs[0]).is_floating_point())
        require(node.op_type != "Clip" or all(not read.shape(bound) for bound in inputs[1:]))
        spread = partial(broadcast, shape=read.shape(result))
        operands = [self._moved(self._form(value), spread) for value in inputs]
        for at in (1, 0) if node.op_type in COMMUTATIVE else (1,):
            if node.op_type in _NEUTRAL and _holds_only(inputs[at], _NEUTRAL[node.op_type]):
                return operands[1 - at]
        return self._mapped(operator, operands, node.op_type in COMMUTATIVE)

    def _mapped(self, operator: Hashable, operands: Sequence[int], commutes: bool) -> int:
        inner = (self._terms[operand] for operand in operands)
        depth = 1 + max(term.depth if isinstance(term, _Mapped) else 0 for term in inner)
        require(depth <= _DEEPEST)
        return self._number(_Mapped(operator, _in_order(commutes, operands), commutes, depth))

    def _moved(self, form: int, move: Callable[[IndexMap], IndexMap]) -> int:
        """Moving the result of an elementwise operator is the same as moving its operands."""

        @cache
        def moved(inner: int) -> int:
            term = self._terms[inner]
            if isinstance(term, _Mapped):
                return self._mapped(term.operator, list(map(moved, term.operands)), term.commutes)
            assert isinstance(term, _Seen)
            if term.view is None:
                raise Decline("a rank is not known")
            return self._number(_Seen(term.source, move(term.view)))

        return moved(form)

    def _joined(self, concat: ir.Node, is_draft: bool) -> int:
        read, result = self._read, concat.outputs[0]
        axis, parts = range(read.rank(result))[read.attribute(concat, "axis")], []
        if is_draft:
            require_concat(read, concat, axis)
        for form in (self._form(value) for value in concat.inputs if value is not None):
            along, pieces = self._parts.get(form, (None, []))
            parts += pieces if along == axis else [form]
        form = self._source(("Concat", axis, *parts), result)
        self._parts[form] = axis, parts
        return form

    def _written_out(self, form: int) -> int:
        """A constant that is seen in another order, as the constant that holds it so."""
        term = self._terms[form]
        if not isinstance(term, _Seen) or term.source not in self._tensors or term.view is None:
            return form
        tensor, view = self._tensors[term.source], term.view
        sizes, strides = ([loop[at] for loop in view.loops] for at in (0, 1))
        if math.prod(sizes) == tensor.size and view.is_in_order:
            return form
        numbers = [view.offset, *sizes, *strides]
        require(all(isinstance(number, int) and number >= 0 for number in numbers))
        flat = np.ascontiguousarray(tensor.numpy()).ravel()
        steps = [stride * flat.itemsize for stride in strides]
        seen = np.ndarray(sizes, flat.dtype, flat, view.offset * flat.itemsize, steps)  # type: ignore[arg-type]
        written = Data(ir.Tensor(np.ascontiguousarray(seen)))
        return self._number(_Seen(self._number(written), IndexMap.of(view.shape)))


def _holds_only(value: ir.Value, number: int) -> bool:
    tensor = constant_tensor(value)
    return bool(tensor and tensor.size <= _LARGEST_NEUTRAL and (tensor.numpy() == number).all())


def _in_order(commutes: bool, operands: Sequence[int | None]) -> tuple[int, ...]:
    numbers = [-1 if operand is None else operand for operand in operands]
    return tuple(sorted(numbers) if commutes and len(numbers) == 2 else numbers)
