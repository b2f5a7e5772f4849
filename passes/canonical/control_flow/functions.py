"""Calls of local functions."""

from collections.abc import Iterator

from graphopt import Decline, Node, Replacement, Rewriter, graph_rule


@graph_rule
def inline_calls(rw: Rewriter) -> Iterator[Replacement]:
    # A call inside a function is inlined when it reaches the model's own graph.
    if any(rw.graph is function.graph for function in rw.model.functions.values()):
        return
    for node in list(rw.graph):
        if node.graph is rw.graph and node.op_identifier() in rw.model.functions:
            yield _inlined(rw, node)


def _inlined(rw: Rewriter, call: Node) -> Replacement:
    function = rw.model.functions[call.op_identifier()]
    for domain, version in function.opset_imports.items():
        if rw.model.opset_imports.get(domain, 1) != version:
            return Decline(f"the function has its own version of the opset {domain!r}", at=call)
    attributes = [*function.attributes.values(), *call.attributes.values()]
    if any(attribute.is_ref() for attribute in attributes):
        return Decline("an attribute is set by another function's caller", at=call)
    arguments = {each.name: each for each in attributes if each.value is not None}
    outputs = rw.inline(function.graph, call.inputs, arguments)
    return dict(zip(call.outputs, outputs, strict=False))
