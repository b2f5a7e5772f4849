"""Having a run tell the shapes of its inner values too."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from graphopt.files import walk, wire
from graphopt.files.formats import read_model_file
from graphopt.graph.dataflow import Structure
from graphopt.ort.arrays import END_OF_SHAPE
from graphopt.ort.session import Program

_JOINED = 256
_WITH_CONTAINERS = ("Optional", "Sequence", "ZipMap")


def add_shapes_output(graph: onnx.GraphProto, names: Sequence[str], output: str) -> None:
    """All shapes go in one output, since ONNX Runtime takes quadratic time over many."""
    end = f"{output}/end"
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([END_OF_SHAPE], np.int64), end))
    parts = []
    for number, name in enumerate(names):
        graph.node.add(op_type="Shape", input=[name], output=[f"{output}/{number}"])
        parts += [f"{output}/{number}", end]
    groups = {
        f"{output}/from{at}": parts[at : at + _JOINED] for at in range(0, len(parts), _JOINED)
    }
    for name, group in (*groups.items(), (output, list(groups))):
        graph.node.append(onnx.helper.make_node("Concat", group, [name], axis=0))
    graph.output.add(name=output)


def worth_surveying(graph: ir.Graph) -> list[ir.Value]:
    """The values that can be inputs of a region, and whose operator is likely to give a tensor."""
    structure = Structure()
    nodes = (node for node in graph if not any(word in node.op_type for word in _WITH_CONTAINERS))
    values = [value for value in graph.inputs if isinstance(value.type, ir.TensorType)]
    values += [value for node in nodes for value in node.outputs if value.name]
    return [value for value in values if value not in structure]


def surveying(program: Program, names: Sequence[str]) -> Program:
    """The model file of `program` as it is, with one more output for the shapes of `names`.

    Its weights stay in the file, which ONNX Runtime then maps as it does external data.
    """
    path = Path(str(program.model))
    proto, _ = read_model_file(path)
    for tensor in walk.tensor_protos(proto):
        for entry in tensor.external_data:
            if entry.value == wire.IN_MODEL_FILE:
                entry.value = path.name
    add_shapes_output(proto.graph, names, "graphopt.graph.shapes")
    model = proto.SerializeToString()
    return replace(program, model=model, folder=str(path.parent), notes_shapes=True)
