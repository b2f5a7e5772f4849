"""The memoized walk that derives facts, without recursion along the graph."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphopt.files.walk import bodies
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import is_deterministic, reads, reads_shape_only, upstream
from graphopt.graph.shapes import nesting
from graphopt.graph.shapes.facts import UNKNOWN, Facts, combined, of_constant
from graphopt.graph.shapes.operators import RULES, Call, Underivable, infer_with_onnx
from graphopt.graph.shapes.size import Dim, Size
from graphopt.graph.shapes.symbols import Symbols
from graphopt.graph.size_operands import size_operands

# A longer formula helps no rewrite, and may double in length with every node.
_MAX_FORMULA_LENGTH = 400
# What a rule raises on a node whose ranks, axes or attributes do not fit together.
_MALFORMED = (ValueError, LookupError, TypeError, ZeroDivisionError, OverflowError)


@dataclass(eq=False)
class Scope:
    """The facts of a model, or those of one body under an assumption about its inputs."""

    model: ir.Model
    symbols: Symbols
    parent: Scope | None = None
    body: ir.Graph | None = None
    # The attributes of the call, when the body is a function's.
    arguments: Mapping[str, ir.Attr] | None = None
    # When set, the other nodes of the body have the facts that the parent gives them.
    affected: Container[ir.Node] | None = None
    known: dict[ir.Value, Facts] = field(default_factory=dict)
    # Facts that are still true, but may be bettered by deriving them again.
    outdated: dict[ir.Value, Facts] = field(default_factory=dict)
    # The If, Loop or Scan that each body belongs to.
    owners: dict[ir.Graph, ir.Node] = field(default_factory=dict)
    requirements: dict[ir.Node, list[tuple[Dim, int]]] = field(default_factory=dict)
    call_sites: dict[ir.Graph, list[ir.Node]] | None = None

    def facts(self, value: ir.Value) -> Facts:
        pending = [value]
        while value not in self.known:
            top = pending[-1]
            node = top.producer()
            if top in self.known:
                pending.pop()
            elif self.parent is not None and not self._holds(top):
                self.known[top] = self.parent.facts(top)
            elif node is None:
                self._derive_source(top)
            elif missing := [each for each in reads(node) if each not in self.known]:
                pending += missing
            else:
                self._derive(node)
        return self.known[value]

    def assuming(
        self,
        body: ir.Graph,
        inputs: Sequence[Facts],
        arguments: Mapping[str, ir.Attr] | None = None,
    ) -> Scope:
        """A scope in which the inputs of `body` have the facts given."""
        known = dict.fromkeys(body.inputs, UNKNOWN) | dict(zip(body.inputs, inputs, strict=False))
        arguments = self.arguments if arguments is None else arguments
        return Scope(self.model, self.symbols, self, body, arguments, known=known)

    def call(self, node: ir.Node) -> Call:
        inputs = [None if value is None else self.facts(value) for value in node.inputs]
        opset = self.model.opset_imports.get(node.domain)
        if opset is None:
            opset = 1 if node.graph is None else node.graph.opset_imports.get(node.domain, 1)
        return Call(node, inputs, self._attributes(node), opset, self.symbols.fresh, [])

    def _holds(self, value: ir.Value) -> bool:
        graph = value.graph
        if self.affected is not None and graph is self.body:
            return value.producer() in self.affected
        return graph is self.body or graph in self.owners

    def _attributes(self, node: ir.Node) -> Mapping[str, ir.Attr]:
        resolved = {}
        for name, attribute in node.attributes.items():
            reference = attribute.ref_attr_name
            if reference is None:
                resolved[name] = attribute
            elif self.arguments is None:
                raise Underivable
            elif (given := self.arguments.get(reference)) is not None:
                resolved[name] = ir.Attr(name, given.type, given.value)
        return resolved

    def _derive_source(self, value: ir.Value) -> None:
        graph = value.graph
        if not value.is_graph_input() or not isinstance(graph, ir.Graph):
            self.known[value] = (
                UNKNOWN if value.const_value is None else of_constant(value.const_value)
            )
        elif graph is self.model.graph:
            self.known[value] = self.symbols.declared(value)
        else:
            self._record(graph.inputs, self._body_inputs(graph))

    def _record(self, values: Sequence[ir.Value], derived: Sequence[Facts]) -> None:
        for index, value in enumerate(values):
            facts = derived[index] if index < len(derived) else UNKNOWN
            earlier = self.known.get(value) or self.outdated.pop(value, None)
            self.known[value] = facts if earlier is None else combined(earlier, facts)

    def _body_inputs(self, body: ir.Graph) -> Sequence[Facts]:
        if body not in self.owners and self.parent is None:
            if body not in (self.call_sites or ()):
                self._index_bodies()
            if sites := (self.call_sites or {}).get(body):
                return nesting.function_inputs(self, body, sites)
        try:
            return nesting.body_inputs(self, self.call(self.owners[body]))
        except (Underivable, *_MALFORMED):
            return ()

    def _index_bodies(self) -> None:
        functions = self.model.functions
        self.call_sites = {function.graph: [] for function in functions.values()}
        for graph in (self.model.graph, *self.call_sites):
            for node in graph.all_nodes():
                self.owners.update(dict.fromkeys(bodies(node), node))
                if node.op_identifier() in functions:
                    self.call_sites[functions[node.op_identifier()].graph].append(node)

    def _derive(self, node: ir.Node) -> None:
        try:
            call = self.call(node)
            outputs = [_bounded(call, facts) for facts in self._apply(call)]
            if call.requirements and node.graph is not None:
                self.requirements[node] = call.requirements
        except (Underivable, *_MALFORMED):
            outputs = []
        self._record(node.outputs, outputs)
        symbols = self.symbols
        names = _symbols_in(outputs)
        if not symbols.owe_nothing_to_data(names) and self._is_sized_by_sizes(node):
            symbols.of_sizes.update(names - symbols.minimums.keys())

    def _is_sized_by_sizes(self, node: ir.Node) -> bool:
        """Whether the sizes of the outputs are sure to depend on no data, but only on shapes."""
        if (node.domain, node.op_type) not in RULES or bodies(node):
            return False
        nodes, leaves = upstream(
            filter(None, size_operands(node)),
            lambda value: not reads_shape_only(value.producer() or node),
        )
        measuring = [leaf.producer() for leaf in leaves if constant_tensor(leaf) is None]
        if not all(measuring) or not all(map(is_deterministic, nodes)):
            return False
        sources = [self.facts(v) for each in (node, *measuring) if each for v in each.inputs if v]
        is_known = all(facts.shape is not None for facts in sources)
        return is_known and self.symbols.owe_nothing_to_data(_symbols_in(sources))

    def _apply(self, call: Call) -> Sequence[Facts]:
        node = call.node
        if graphs := bodies(node):
            self.owners.update(dict.fromkeys(graphs, node))
            return nesting.control_flow_outputs(self, call)
        if rule := RULES.get((node.domain, node.op_type)):
            try:
                outputs = rule(call)
                return [outputs] if isinstance(outputs, Facts) else outputs
            except (Underivable, *_MALFORMED):
                call.requirements.clear()
        if function := self.model.functions.get(node.op_identifier()):
            return nesting.function_outputs(self, function, call)
        inferred = infer_with_onnx(call)
        if inferred is not None:
            return inferred
        return [Facts(_annotated_dtype(value)) for value in node.outputs]


def _symbols_in(described: Sequence[Facts]) -> set[str]:
    sizes = (dim for facts in described for dim in facts.shape or () if isinstance(dim, Size))
    return {name for size in sizes for name in size.symbols}


def _annotated_dtype(value: ir.Value) -> ir.DataType | None:
    return value.dtype if isinstance(value.type, ir.TensorType) else None


def _bounded(call: Call, facts: Facts) -> Facts:
    """`facts` without formulas that are too long and lengths that are impossible."""
    if facts.shape is not None and not all(map(_is_usable_length, facts.shape)):
        dims = (dim if _is_usable_length(dim) else call.fresh() for dim in facts.shape)
        return Facts(facts.dtype, tuple(dims))
    if facts.elements is not None and any(map(_is_too_long, facts.elements.flat)):
        return Facts(facts.dtype, facts.shape)
    return facts


def _is_usable_length(dim: Dim) -> bool:
    return dim >= 0 if isinstance(dim, int) else not _is_too_long(dim)


def _is_too_long(dim: Dim | None) -> bool:
    if not isinstance(dim, Size):
        return False
    length = sum(len(atom.text) + 4 for monomial, _ in dim.terms for atom in monomial)
    return length > _MAX_FORMULA_LENGTH
