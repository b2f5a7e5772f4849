"""The only code that edits the model while passes run."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from graphopt.base.spelling import matches
from graphopt.files import walk
from graphopt.files.walk import bodies
from graphopt.graph.builder import detach
from graphopt.graph.calls import Calls
from graphopt.graph.change import Change, can_become_output, is_draft, is_used
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import nested, reads
from graphopt.graph.header import minimize_header
from graphopt.graph.order import Order
from graphopt.graph.quantization_notes import QuantizationNotes, pass_on_note
from graphopt.graph.shapes import Shapes
from graphopt.graph.shapes.symbols import Aliases

_SHARED_CONSTANT_BYTES = 256

ConstantKey = tuple[ir.DataType, Sequence[int], bytes]
OnReplace = Callable[[ir.Value, ir.Value], None]


class Editor:
    """Commits changes, and keeps names, order, shapes and the interface right as it does."""

    def __init__(
        self, model: ir.Model, keep: Sequence[str] = (), aliases: Aliases | None = None
    ) -> None:
        self.model = model
        self.shapes = Shapes(model, aliases)
        self.order = Order(model)
        self.on_replace: list[OnReplace] = []
        self._keep = keep
        self._calls = Calls(model)
        self.quantization_notes = QuantizationNotes(model)
        self._serial = itertools.count()
        values = walk.all_values(model)
        self._names = {value.name for value in values}
        self._node_names = {node.name for node in walk.all_nodes(model)}
        self.first_weight_bytes = self.weight_bytes = _constant_bytes(values)
        self._small_constants: dict[ConstantKey, ir.Value] = {}
        for value in model.graph.initializers.values():
            if key := _constant_key(value):
                self._small_constants.setdefault(key, value)

    def is_kept(self, node: ir.Node) -> bool:
        return any(matches(node.name or "", glob) for glob in self._keep)

    def touches_kept(self, change: Change) -> bool:
        bypassed = [node for value in change.replace if (node := value.producer()) is not None]
        return bool(self._keep) and any(map(self.is_kept, nested([*bypassed, *change.removed])))

    def commit(self, change: Change) -> list[ir.Node]:
        """Apply `change`, and return the nodes that are new or have new inputs."""
        graph = change.graph
        added = list(change.added)
        replace = self._with_output_producers(change, added)
        replace = self._place_constants(graph, replace, added)
        near = [node for value in replace if (node := value.producer()) is not None]
        drafted = set(nested(added))
        namesakes = {node: node.name for node in added}
        self._name(added)
        _pass_on_identities(change, namesakes)
        in_order = self.order.insert(graph, added, near or list(itertools.islice(graph, 1)))
        moves = [
            (use, _behind_output_name(old, new))
            for old, new in replace.items()
            for use in old.uses()
            if use.node not in drafted
        ]
        for old, new in replace.items():
            self.shapes.replacing(old, new)
        for use, new in moves:
            use.node.replace_input_with(use.idx, new)
        for old, new in replace.items():
            self._hand_over(old, new, drafted)
        self._calls.update(added, change.removed)
        self._remove(change, replace)
        self._import_domains(graph, drafted)
        if not (in_order and all(map(self.order.precedes_consumers, replace.values()))):
            self.order.sort(graph)
        return [*added, *(use.node for use, _ in moves)]

    def finish(self) -> None:
        """Bring the model's annotations and header up to date, before it is saved."""
        self.quantization_notes.restore_weights()
        self.shapes.annotate()
        minimize_header(self.model)

    def _with_output_producers(
        self, change: Change, added: list[ir.Node]
    ) -> dict[ir.Value, ir.Value]:
        """Give each replaced graph output a producer of its own in the same graph."""
        replace = dict(change.replace)
        taken: set[ir.Value] = set()
        for old, new in change.replace.items():
            if not old.is_graph_output():
                continue
            if is_draft(new) and new.const_value is not None:
                added.append(_constant_node(new.const_value))
            elif new in taken or not (is_draft(new) or can_become_output(new, change.graph)):
                added.append(ir.Node("", "Identity", [new]))
            else:
                taken.add(new)
                continue
            replace[old] = added[-1].outputs[0]
        return replace

    def _place_constants(
        self, graph: ir.Graph, replace: dict[ir.Value, ir.Value], added: list[ir.Node]
    ) -> dict[ir.Value, ir.Value]:
        """Make drafted constants initializers, or Constant nodes where a function holds them."""
        in_function = self.model.graph not in self.order.scopes(graph)
        homes: dict[ir.Value, ir.Value] = {}
        for value in [*replace.values(), *(value for node in added for value in reads(node))]:
            if is_draft(value) and value.const_value is not None and value not in homes:
                if in_function:
                    added.insert(0, _constant_node(value.const_value))
                    homes[value] = added[0].outputs[0]
                else:
                    homes[value] = self._initializer(value)
                if homes[value] is not value:
                    value.replace_all_uses_with(homes[value])
        return {old: homes.get(new, new) for old, new in replace.items()}

    def _initializer(self, draft: ir.Value) -> ir.Value:
        if key := _constant_key(draft):
            if (equal := self._small_constants.get(key)) and equal.is_initializer():
                return equal
            self._small_constants[key] = draft
        draft.name = self._fresh("const", self._names)
        self.model.graph.register_initializer(draft)
        self.weight_bytes += _constant_bytes([draft])
        return draft

    def _name(self, nodes: Iterable[ir.Node]) -> None:
        for node in nested(nodes):
            if not node.name or node.name in self._node_names:
                node.name = self._fresh(node.op_type, self._node_names)
            self._node_names.add(node.name)
            values = [value for value in node.outputs if value.name != ""]
            values += [v for body in bodies(node) for v in (*body.inputs, *_weights_of(body))]
            for value in values:
                value.name = self._fresh(node.op_type.lower(), self._names)
            self.weight_bytes += _constant_bytes(values)

    def _fresh(self, stem: str, taken: set[str | None]) -> str:
        while (name := f"{stem}_{next(self._serial)}") in taken:
            pass
        taken.add(name)
        return name

    def _hand_over(self, old: ir.Value, new: ir.Value, drafted: set[ir.Node]) -> None:
        """Let `new` be known as `old` was, where it is new or an output."""
        for listener in self.on_replace:
            listener(old, new)
        if (after := new.producer()) is None or old.is_graph_input():
            return
        if old.is_graph_output() or (after in drafted and not new.is_graph_output()):
            spare, wanted = new.name, old.name
            old.name, new.name = spare, wanted
            new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
            new.metadata_props.update(old.metadata_props)
            pass_on_note(old, new)
        if old.is_graph_output() and old.graph is not None:
            outputs = old.graph.outputs
            for position in [at for at, output in enumerate(outputs) if output is old]:
                outputs[position] = new

    def _remove(self, change: Change, replace: dict[ir.Value, ir.Value]) -> None:
        orphans = [*replace, *(v for v in change.unused if isinstance(v, ir.Value))]
        for node in change.removed:
            orphans += reads(node)
            inner = list(nested([node]))
            values = [value for child in inner for value in child.outputs]
            values += [v for child in inner for body in bodies(child) for v in _weights_of(body)]
            self.weight_bytes -= _constant_bytes(values)
            self.shapes.forget(values)
            detach([node])
            assert node.graph is not None
            node.graph.remove(node)
            self.order.forget(node)
        for value in dict.fromkeys(orphans):
            if value.is_initializer() and not value.is_graph_input() and not is_used(value):
                assert value.graph is not None and value.name is not None
                self.weight_bytes -= _constant_bytes([value])
                self.shapes.forget([value])
                del value.graph.initializers[value.name]

    def _import_domains(self, graph: ir.Graph, nodes: Iterable[ir.Node]) -> None:
        *_, root = self.order.scopes(graph)
        for domain in sorted({node.domain for node in nodes}):
            version = self.model.opset_imports.setdefault(domain, 1)
            root.opset_imports.setdefault(domain, version)


def _behind_output_name(old: ir.Value, new: ir.Value) -> ir.Value:
    """What the readers of `old` move to: not the Identity that only gives an output its name."""
    node = new.producer()
    if node is None or node.op_type != "Identity" or not old.is_graph_output():
        return new
    return node.inputs[0] or new


def _pass_on_identities(change: Change, namesakes: dict[ir.Node, str | None]) -> None:
    """Give each new node the name and notes of one that goes: by name, kind or output."""
    by_name = {node.name: node for node in change.removed if node.name}
    going: dict[str, list[ir.Node]] = defaultdict(list)
    for node in change.removed:
        going[node.op_type].append(node)
    same_output = {new.producer(): old.producer() for old, new in change.replace.items()}
    unclaimed = set(change.removed)
    for heir in change.added:
        kin = going[heir.op_type]
        only_kin = kin[0] if len(kin) == 1 else None
        choices = (by_name.get(namesakes[heir] or ""), only_kin, same_output.get(heir))
        if (donor := next((node for node in choices if node in unclaimed), None)) is not None:
            unclaimed.remove(donor)
            heir.name, heir.doc_string = donor.name, heir.doc_string or donor.doc_string
            heir.metadata_props.update(donor.metadata_props)


def _weights_of(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.initializers.values() if not value.is_graph_input()]


def _constant_bytes(values: Iterable[ir.Value]) -> int:
    return sum(tensor.nbytes for value in values if (tensor := constant_tensor(value)) is not None)


def _constant_key(value: ir.Value) -> ConstantKey | None:
    tensor = constant_tensor(value)
    if tensor is None or tensor.dtype.is_string() or tensor.nbytes > _SHARED_CONSTANT_BYTES:
        return None
    return (
        None if value.is_graph_output() else (tensor.dtype, tensor.shape.numpy(), tensor.tobytes())
    )


def _constant_node(tensor: ir.TensorProtocol) -> ir.Node:
    return ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)])
