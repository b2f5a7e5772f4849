"""Passes written for ONNX GraphSurgeon."""

import functools
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import onnx

from graphopt.files import walk
from graphopt.files.normalize import remove_if
from graphopt.plugins.model_pass import model_pass
from graphopt.rewrite.rule import Pass, Phase

_Attribute = onnx.AttributeProto
_LISTS = (_Attribute.INTS, _Attribute.FLOATS, _Attribute.STRINGS)


def surgeon_pass(
    name: str,
    function: Callable[..., object],
    *,
    description: str = "",
    phase: Phase = Phase.CANONICALIZE,
    before: Sequence[str] = (),
    after: Sequence[str] = (),
) -> Pass:
    """Make a pass of a function that edits an `onnx_graphsurgeon.Graph`, or returns another.

    The graph is a scratch copy, and its edits are checked as those of a `model_pass` are.
    """

    @functools.wraps(function)
    def edit(model: onnx.ModelProto, **options: Any) -> onnx.ModelProto:
        import onnx_graphsurgeon as gs

        aside = _SetAside(model)
        graph = gs.import_onnx(model)
        answer = function(graph, **options)
        if not isinstance(answer, gs.Graph | None):
            raise TypeError(f"it returned {type(answer).__name__}, not a Graph or None")
        result: onnx.ModelProto = gs.export_onnx(answer or graph, do_type_check=False)
        for body in walk.body_protos(result):
            # GraphSurgeon's way to delete a node is to disconnect it, and `cleanup` is optional.
            remove_if(body.node, lambda node: not node.output)
        aside.put_back(result)
        return result

    return model_pass(name, edit, description=description, phase=phase, before=before, after=after)


class _SetAside:
    """Takes from a model what GraphSurgeon would lose or fail on, lest that count as an edit."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        inputs = {info.name for info in graph.input}
        read = {name for node in _nodes(model) for name in node.input}
        read.update(info.name for info in graph.output)
        self._weights = _take(graph.initializer, lambda w: w.name in inputs or w.name not in read)
        self._types = {}
        for info in _declarations(model):
            if not info.type.HasField("tensor_type"):
                self._types[info.name] = deepcopy(info.type)
                info.ClearField("type")
        overloaded = {(each.domain, each.name) for each in model.functions if each.overload}
        self._functions = _take(model.functions, lambda f: (f.domain, f.name) in overloaded)
        self._nodes = {
            _identity(node): (node.overload, _take(node.attribute, _is_empty_list))
            for node in _nodes(model)
        }

    def put_back(self, model: onnx.ModelProto) -> None:
        for node in _nodes(model):
            node.overload, empty_lists = self._nodes.get(_identity(node), ("", []))
            present = {attribute.name for attribute in node.attribute}
            node.attribute.extend(each for each in empty_lists if each.name not in present)
        for info in _declarations(model):
            if info.name in self._types:
                info.type.CopyFrom(self._types[info.name])
        present = {weight.name for weight in model.graph.initializer}
        model.graph.initializer.extend(w for w in self._weights if w.name not in present)
        model.functions.extend(self._functions)


def _nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for body in walk.body_protos(model) for node in body.node]


def _declarations(model: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    for body in walk.body_protos(model):
        if isinstance(body, onnx.GraphProto):
            yield from (*body.input, *body.output)


def _identity(node: onnx.NodeProto) -> tuple[str, ...]:
    return node.domain, node.op_type, *node.output


def _is_empty_list(attribute: onnx.AttributeProto) -> bool:
    is_list = attribute.type in _LISTS and not attribute.ref_attr_name
    return is_list and not onnx.helper.get_attribute_value(attribute)


def _take(repeated: Any, wanted: Callable[[Any], bool]) -> list[Any]:
    """Remove the wanted messages from a repeated field, and return copies of them."""
    positions = [position for position, item in enumerate(repeated) if wanted(item)]
    return [deepcopy(repeated.pop(position)) for position in reversed(positions)][::-1]
