"""Shapes and values from real runs of the model, for any value in it.

Shapes follow from the sizes that runs of the whole graph showed. Values are computed when first
asked for, from the nearest ones that are on disk, so memory never holds all of a model's values.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from graphopt.check.claim import Side, declared_type, tensor_type
from graphopt.check.execute import programs
from graphopt.check.execute.context import Context, is_plain
from graphopt.check.execute.writer import Unwritable
from graphopt.files import walk
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import upstream
from graphopt.graph.editor import Editor
from graphopt.graph.shapes import Dim, Shapes
from graphopt.graph.shapes.size import Size, evaluate
from graphopt.ort.arrays import Feeds, Shape, Stored, fetch
from graphopt.ort.session import RunError
from graphopt.ort.threads import CORES
from graphopt.ort.worker import WorkerError

_WITH_CONTAINERS = ("Optional", "Sequence", "ZipMap")


class Captures:
    """Runs are numbered as `feeds` are. `surveys` has their shapes by name, if those are known."""

    def __init__(
        self,
        editor: Editor,
        context: Context,
        feeds: Sequence[Feeds],
        surveys: Sequence[Mapping[str, Shape]] = (),
    ) -> None:
        self.runs = range(len(feeds))
        self._model, self._order, self._facts = editor.model, editor.order, editor.shapes
        self._context = context
        self._failed: set[tuple[ir.Value, int]] = set()
        self._values: list[dict[ir.Value, Stored]] = [self._inputs(given) for given in feeds]
        values = {value.name: value for value in walk.values(self._model.graph)}
        self._shapes = [
            {values[name]: shape for name, shape in survey.items() if name in values}
            for survey in surveys or [{}] * len(feeds)
        ]
        self._sizes = list(map(self._symbols_in, self._shapes))
        editor.on_replace.append(self.hand_over)

    def shapes(self, values: Sequence[ir.Value], run: int) -> tuple[Shape, ...] | None:
        """The shapes of `values`, if they are known without computing anything more."""
        known = self._shapes[run]
        for value in values:
            if value not in known:
                dims = self._facts.shape(value)
                if dims is None or value.graph is not self._model.graph:
                    return None
                try:
                    known[value] = tuple(evaluate(dim, self._sizes[run]) for dim in dims)
                except (KeyError, ZeroDivisionError):
                    return None
        return tuple(known[value] for value in values)

    def _symbols_in(self, shapes: Mapping[ir.Value, Shape]) -> dict[str, int]:
        pairs = (zip(self._facts.shape(v) or (), s, strict=False) for v, s in shapes.items())
        return {d.name: n for pair in pairs for d, n in pair if isinstance(d, Size) and d.name}

    def values(self, values: Sequence[ir.Value], run: int) -> list[Stored] | None:
        """The contents of `values`, or None if the run does not reach them."""
        known = self._values[run]
        missing = [value for value in values if value not in known]
        if missing and not any((value, run) in self._failed for value in missing):
            try:
                self._compute(missing, run)
            except (RunError, WorkerError, Unwritable):
                self._failed.update((value, run) for value in missing)
        return [known[v] for v in values] if all(v in known for v in values) else None

    def reaching(self, graph: ir.Graph) -> list[int]:
        return [run for run in self.runs if self.reaches(graph, run)]

    def reaches(self, graph: ir.Graph, run: int) -> bool:
        """Whether the run takes every branch that leads into `graph`."""
        for scope in self._order.scopes(graph):
            owner = self._order.owner.get(scope)
            if owner is not None and owner.op_type == "If" and owner.inputs[0] is not None:
                condition = self.values([owner.inputs[0]], run)
                is_then = owner.attributes["then_branch"].value is scope
                if condition is None or bool(np.all(condition[0])) != is_then:
                    return False
        return True

    def hand_over(self, old: ir.Value, new: ir.Value) -> None:
        """Let `new`, which replaces `old`, have what is known of that."""
        for table in (*self._values, *self._shapes):
            if old in table:
                table.setdefault(new, table[old])

    def _inputs(self, feeds: Feeds) -> dict[ir.Value, Stored]:
        known = {}
        for value in self._model.graph.inputs:
            if value.name and value.name in feeds:
                known[value] = feeds[value.name]
            elif value.const_value is not None:
                known[value] = self._context.store_weight(value, value.const_value)
        return known

    def _compute(self, wanted: Sequence[ir.Value], run: int) -> None:
        known = self._values[run]
        nodes, leaves = upstream(wanted, lambda v: v not in known and constant_tensor(v) is None)
        for value in leaves:
            if (tensor := constant_tensor(value)) is None and value not in known:
                known[value] = self._argument(value, run)
            elif tensor is not None and value in wanted:
                known[value] = self._context.store_weight(value, tensor)
        inputs = {f"x{at}": v for at, v in enumerate(leaves) if constant_tensor(v) is None}
        members = set(nodes)
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value in wanted or (value not in known and self._leaves_region(value, members))
        ]
        if not outputs:
            return
        types = [found for value in inputs.values() if (found := type_of(value, known[value]))]
        if len(types) < len(inputs):
            raise Unwritable("the type of a value is not known")
        context, feeds = self._context, {name: known[value] for name, value in inputs.items()}
        program = programs.plain(
            Side(self._model, self._facts, inputs, types, nodes, outputs).seeded(), context
        )
        backend = context.backend(threads=CORES if program.is_large else 1)
        [results] = context.run(program, backend, [feeds])
        if isinstance(results, str):
            raise RunError(results)
        known.update(zip(outputs, results, strict=True))

    def _leaves_region(self, value: ir.Value, members: set[ir.Node]) -> bool:
        """Whether later captures will start from `value`."""
        outside = any(use.node not in members for use in value.uses())
        return outside and is_plain(self._facts.dtype(value))

    def _argument(self, value: ir.Value, run: int) -> Stored:
        """What an input holds in a body's first iteration, or at a function's first call."""
        graph = value.graph
        caller = None if graph is None else self._order.owner.get(graph) or self._first_call(graph)
        if graph is None or caller is None or not value.is_graph_input():
            raise Unwritable(f"nothing feeds {value.name!r}")
        position = list(graph.inputs).index(value)
        if caller.op_type == "Loop" and position < 2:
            return np.array(True) if position else np.array(0, np.int64)
        source = caller.inputs[position] if position < len(caller.inputs) else None
        found = None if source is None else self.values([source], run)
        if found is None or (not caller.domain and caller.op_type not in ("Loop", "Scan")):
            raise Unwritable(f"nothing feeds {value.name!r}")
        scanned = position - len(graph.inputs) + caller.attributes.get_int("num_scan_inputs", 0)
        if caller.op_type != "Scan" or scanned < 0:
            return found[0]
        axes = caller.attributes.get_ints("scan_input_axes", [0] * (scanned + 1))
        steps = np.moveaxis(fetch(found[0]), axes[scanned], 0)
        if not len(steps):
            raise RunError("the scan has no steps")
        return np.array(steps[0])

    def _first_call(self, graph: ir.Graph) -> ir.Node | None:
        called = [key for key, function in self._model.functions.items() if function.graph is graph]
        nodes = walk.all_nodes(self._model)
        return next((node for node in nodes if node.op_identifier() in called), None)


def type_of(value: ir.Value, content: Stored) -> onnx.TypeProto | None:
    """The type under which captured `content` is fed in place of `value`."""
    if value.is_graph_input() and value.type is not None:
        return declared_type(value)
    if isinstance(content, list):
        item = type_of(value, content[0]) if content else None
        return item and onnx.helper.make_sequence_type_proto(item)
    return tensor_type(ir.DataType.from_numpy(content.dtype)) if hasattr(content, "dtype") else None


def worth_surveying(graph: ir.Graph, shapes: Shapes) -> list[ir.Value]:
    """The likely tensors whose shapes do not follow from those of earlier ones."""
    nodes = (node for node in graph if not any(word in node.op_type for word in _WITH_CONTAINERS))
    known = {name for value in graph.inputs for name in _bare_symbols(shapes.shape(value))}
    found = []
    for value in (value for node in nodes for value in node.outputs if value.name):
        dims = shapes.shape(value)
        if dims is None or any(isinstance(d, Size) and not d.symbols <= known for d in dims):
            found.append(value)
            known.update(_bare_symbols(dims))
    return found


def _bare_symbols(dims: Sequence[Dim] | None) -> list[str]:
    return [dim.name for dim in dims or () if isinstance(dim, Size) and dim.name]
