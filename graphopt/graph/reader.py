"""A rule's read-only view of the model."""

from collections.abc import Container, Hashable, Iterable, Iterator
from typing import Any, Protocol

import onnx
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.graph.constants import constant_tensor, fingerprint
from graphopt.graph.dataflow import has_references, is_deterministic
from graphopt.graph.decline import Decline
from graphopt.graph.schemas import Signature, signature
from graphopt.graph.shapes import Dim, Shapes

_NEWEST_OPSET = onnx.defs.onnx_opset_version()


class Matcher(Protocol):
    def bindings(self, reader: "Reader", value: ir.Value | None) -> Iterator[dict[str, Any]]: ...


class Reader:
    """Answers questions about the model, and notes the nodes that the answers rest on.

    `shape`, `rank`, `dtype` and `attribute` raise `Decline` when the answer is not known, so a
    rule need not test for that. `shapes` answers the same questions with None instead.
    """

    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        self.model = model
        self.shapes = shapes
        self.opset = model.opset_imports.get("", 0)
        self._seen: dict[ir.Node, None] = {}
        self._misses: dict[str, None] = {}
        # For each analysis: the values that it is working on, and what it has found.
        self._analyses: dict[object, tuple[list[ir.Value], dict[Hashable, Any]]] = {}

    def shape(self, value: ir.Value) -> tuple[Dim, ...]:
        """The sizes of `value`. Two of them compare equal only if they are on every run."""
        if (shape := self.shapes.shape(value)) is None:
            raise Decline("a rank is not known")
        return shape

    def rank(self, value: ir.Value) -> int:
        return len(self.shape(value))

    def dtype(self, value: ir.Value) -> ir.DataType:
        if (dtype := self.shapes.dtype(value)) is None:
            raise Decline("an element type is not known")
        return dtype

    def tensor(self, value: ir.Value | None) -> ir.TensorProtocol | None:
        """The constant behind `value` with its data still unread, or None."""
        return None if value is None else constant_tensor(value)

    def constant(self, value: ir.Value | None) -> Array | None:
        """The data of `value` if it is constant, read-only, or None."""
        if (tensor := self.tensor(value)) is None:
            return None
        array: Array = tensor.numpy().view()
        array.flags.writeable = False
        return array

    def fingerprint(self, value: ir.Value) -> Hashable:
        """Equal for equal constants, seldom for others, and quick even for large ones."""
        return fingerprint(value)

    def attribute(self, node: ir.Node, name: str, default: Any = None) -> Any:
        """An attribute of `node`, else the standard's default for it, else `default`.

        Where the opset has made the attribute an input (`axes`, `pads`, `min`), this reads that
        input. Lists come as tuples.
        """
        if (attribute := node.attributes.get(name)) is not None:
            if attribute.is_ref():
                raise Decline(f"{name} is set by the function's caller")
            return tuple(attribute.value) if isinstance(attribute.value, list) else attribute.value
        # ONNX Runtime runs some operators, such as LayerNormalization, before their first opset.
        formal = self._signature(node.op_type, node.domain)
        if (formal := formal or signature(node.op_type, node.domain, _NEWEST_OPSET)) is None:
            return default
        given = dict(zip(formal.inputs, node.inputs, strict=False))
        if given.get(name) is None:
            return formal.defaults.get(name, default)
        if (array := self.constant(given[name])) is None:
            raise Decline(f"{name} is not constant")
        if name in ("axes", "ends", "starts", "steps"):  # A scalar stands for a list of one.
            return tuple(array.ravel().tolist())
        return tuple(array.tolist()) if array.ndim else array.item()

    def producer(self, value: ir.Value | None, *op_types: str, domain: str = "") -> ir.Node | None:
        """The node that computes `value`, if it is one of `op_types` (any, if none are given)."""
        node = self._standard_producer(value, domain)
        if node is None or (op_types and node.op_type not in op_types):
            return None
        self._seen[node] = None
        return node

    def match(self, pattern: Matcher, value: ir.Value | None) -> dict[str, Any] | None:
        """What the names in `pattern` stand for if it matches at `value`, or None."""
        return next(pattern.bindings(self, value), None)

    def matches(self, pattern: Matcher, value: ir.Value | None) -> Iterator[dict[str, Any]]:
        """The same for each way in which it matches."""
        return pattern.bindings(self, value)

    def sole_consumer(self, value: ir.Value) -> ir.Node | None:
        """The one node that reads `value`; None if there are more, or it is a graph output."""
        readers = (use.node for use in value.uses() if use.node.graph is not None)
        first = None if value.is_graph_output() else next(readers, None)
        return first if all(node is first for node in readers) else None

    def are_used_only_by(self, values: Iterable[ir.Value], nodes: Container[ir.Node]) -> bool:
        """Whether no other node reads any of `values`, and none is a graph output."""
        return not any(
            value.is_graph_output()
            or any(user.graph is not None and user not in nodes for user, _ in value.uses())
            for value in values
        )

    def is_deterministic(self, node: ir.Node) -> bool:
        """Whether `node` is a standard operator that draws no random numbers, bodies included."""
        return is_deterministic(node)

    def _miss(self, reason: str) -> None:
        """Note why a pattern of the right operators does not match."""
        self._misses[reason] = None

    def _standard_producer(self, value: ir.Value | None, domain: str = "") -> ir.Node | None:
        node = None if value is None else value.producer()
        if node is None or node.domain != domain:
            return None
        return None if self.model.functions and has_references(node) else node

    def _signature(self, op_type: str, domain: str) -> Signature | None:
        return signature(op_type, domain, self.model.opset_imports.get(domain, 1))
