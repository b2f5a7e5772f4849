"""The forms in which a side runs. A whole model runs from its own file wherever it can."""

import onnx

from graphopt.check.claim import Side
from graphopt.check.execute.context import Context
from graphopt.check.execute.instruments import Float16Emulation, computes_in_half, holds_half
from graphopt.check.execute.writer import Writer, add_shapes_output, set_seed
from graphopt.files import walk
from graphopt.ort.arrays import Feeds
from graphopt.ort.session import Program

_QUICKLY_READ_BYTES = 8 << 20


def plain(side: Side, context: Context, *, defined: bool = False) -> Program:
    """As the standard says that it computes. It is meant to run with no optimizations."""
    if context.provider == "cpu" and computes_in_half(side):
        return Float16Emulation(side, context, defined=defined).program()
    if not _runs_from_file(side, context, defined):
        return Writer(side, context, defined=defined).program()
    assert side.path is not None
    is_heavy = side.path.stat().st_size > _QUICKLY_READ_BYTES
    return (
        _outlined(side, context)
        if is_heavy or side.seeds or side.measured
        else Program(str(side.path))
    )


def deployed(side: Side, context: Context, *, defined: bool = False) -> Program:
    """As a user's session gets it."""
    if not _runs_from_file(side, context, defined):
        return Writer(side, context, weights="constant", defined=defined).program()
    return _outlined(side, context) if side.seeds else Program(str(side.path))


def measured(side: Side, context: Context) -> Program:
    """As deployed, but with the rounding of float16 that a GPU has and a CPU would hide."""
    if context.provider == "cpu" and holds_half(side):
        return Float16Emulation(side, context, weights="constant").program()
    return deployed(side, context)


def standalone(side: Side, context: Context, feeds: Feeds) -> onnx.ModelProto:
    """A region with its weights inside, for inputs of the shapes of `feeds`."""
    writer = Writer(side, context, weights="inside")
    writer.program()
    graph = writer.proto.graph
    for info in graph.input:
        if info.type.HasField("tensor_type"):
            dtype = info.type.tensor_type.elem_type
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, feeds[info.name].shape))
    for position, (info, value) in enumerate(zip(graph.output, side.outputs, strict=True)):
        graph.node.add(op_type="Identity", input=[info.name], output=[f"y{position}"])
        info.name = f"y{position}"
        if (element_type := side.shapes.dtype(value)) is not None:
            shape = side.shapes.shape(value)
            sizes = None if shape is None else [None] * len(shape)
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type, sizes))
    return writer.proto


def _runs_from_file(side: Side, context: Context, defined: bool) -> bool:
    return side.path is not None and not context.definitions.names(side.nodes, stand_in=not defined)


def _outlined(side: Side, context: Context) -> Program:
    """The file with its large weights mapped where they lie, and with seeds and `measured`."""
    assert side.path is not None
    proto = context.outline(side.path)
    if side.seeds:
        _seed(proto, side)
    if side.measured:
        add_shapes_output(proto.graph, [value.name or "" for value in side.measured])
    return Program(
        proto.SerializeToString(),
        random=bool(side.seeds),
        outline_of=str(side.path),
        notes_shapes=bool(side.measured),
    )


def _seed(proto: onnx.ModelProto, side: Side) -> None:
    """Loading has renamed values only where they shared a name, and then the order is the same."""
    operators = {node.op_type for node in side.seeds}
    loaded = [node for node in walk.all_nodes(side.model) if node.op_type in operators]
    stored = [n for body in walk.body_protos(proto) for n in body.node if n.op_type in operators]
    if {node.outputs[0].name for node in loaded} == {node.output[0] for node in stored}:
        loaded.sort(key=lambda node: node.outputs[0].name or "")
        stored.sort(key=lambda node: node.output[0])
    for node, counterpart in zip(loaded, stored, strict=False):
        if node in side.seeds:
            set_seed(counterpart, side.seeds[node])
