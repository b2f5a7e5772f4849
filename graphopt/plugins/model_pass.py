"""Passes written as a function from one ModelProto to another."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx
import onnx.inliner
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.files import walk
from graphopt.files.load import load
from graphopt.files.save import to_proto
from graphopt.graph.decline import InvalidRewrite
from graphopt.graph.shapes import Dim
from graphopt.interface.ports import interface_differences
from graphopt.plugins.diff.proposals import Proposals
from graphopt.rewrite.proposal import Replacement
from graphopt.rewrite.rewriter import Rewriter
from graphopt.rewrite.rule import GraphRule, Pass, Phase


def model_pass(
    name: str,
    function: Callable[..., onnx.ModelProto],
    *,
    description: str = "",
    phase: Phase = Phase.CANONICALIZE,
    before: Sequence[str] = (),
    after: Sequence[str] = (),
    lossy: bool = False,
) -> Pass:
    """Make a pass of a function that takes a scratch copy of the model and returns it edited.

    Each independent region in which the result differs is checked as a rewrite of its own.
    Nothing else is taken from the result: not its names, metadata, opset or interface.
    """

    @functools.wraps(function)
    def propose(rw: Rewriter, **options: Any) -> Iterator[Replacement]:
        if rw.graph is not rw.model.graph:
            return
        copy = _loaded(function(_scratch_copy(rw), **options), rw.model)
        if differences := interface_differences(rw.model, copy):
            yield InvalidRewrite(f"it changes the interface: {'; '.join(differences)}")
            _rename_back(rw.model.graph.inputs, copy.graph.inputs)
            _rename_back(rw.model.graph.outputs, copy.graph.outputs)
        yield from Proposals(rw, copy)

    rule = GraphRule(getattr(function, "__name__", name), propose)
    summary = description or (function.__doc__ or "").strip().partition("\n")[0].rstrip(".")
    return Pass(
        name, [rule], description=summary, phase=phase, before=before, after=after, lossy=lossy
    )


def _scratch_copy(rw: Rewriter) -> onnx.ModelProto:
    """The model, with inferred types and shapes in place of those that its file declared."""
    proto = to_proto(rw.model)
    computed = (v for node in walk.all_nodes(rw.model) for v in node.outputs)
    values = {value.name: value for value in computed if not value.is_graph_output()}
    for body in walk.body_protos(proto):
        body.ClearField("value_info")
        for name in (name for node in body.node for name in node.output if name):
            if name in values and (dtype := rw.shapes.dtype(values[name])):
                shape = rw.shapes.shape(values[name])
                sizes = None if shape is None else [_declared(size) for size in shape]
                body.value_info.append(onnx.helper.make_tensor_value_info(name, dtype, sizes))
    return proto


def _declared(size: Dim) -> int | str | None:
    if isinstance(size, int):
        return size
    return None if "?" in str(size) else str(size)


def _loaded(result: object, model: ir.Model) -> ir.Model:
    """`result` at the versions of `model`, with any functions that it has added inlined."""
    if not isinstance(result, onnx.ModelProto):
        raise TypeError(f"it returned {type(result).__name__}, not an onnx.ModelProto")
    added = [
        (function.domain, function.name)
        for function in result.functions
        if (function.domain, function.name, function.overload) not in model.functions
    ]
    if added:
        result = onnx.inliner.inline_selected_functions(result, added)
    result.ir_version = model.ir_version
    for opset in result.opset_import:
        opset.version = model.opset_imports.get(opset.domain, opset.version)
    try:
        return load(result)
    except InputError as error:
        raise ValueError(f"it returned a broken model: {error}") from error


def _rename_back(old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
    if len(old) == len(new):
        present = {value.name for value in new}
        for before, after in zip(old, new, strict=True):
            if before.name not in present:
                after.name = before.name
