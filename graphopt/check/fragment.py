"""Writing part of a model as a model of its own.

Values are numbered as they are met, so equal fragments give equal bytes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx
import onnx_ir as ir

from graphopt.check.definitions import Definition
from graphopt.check.lab import Lab
from graphopt.check.survey import add_shapes_output
from graphopt.files.standins import restore_map
from graphopt.graph.builder import Builder, detach
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import upstream
from graphopt.graph.decline import Decline
from graphopt.graph.shapes import Shapes
from graphopt.ort.arrays import INLINE_BYTES, Stored, is_narrow
from graphopt.ort.session import Program

_NEWEST_IR_VERSION = 13
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16)
# Their constant operands are weights. Those of other operators are settings, and stay exact.
_ARITHMETIC = frozenset(
    "Add BatchNormalization Conv ConvTranspose Div Einsum GRU Gather Gemm GroupNormalization "
    "InstanceNormalization LSTM LayerNormalization MatMul Mul PRelu RMSNormalization RNN Sub "
    "Sum".split()
)
# CUDA learns the layout of these inputs as it prepacks them, which it does only to initializers.
_PREPACKED_INPUTS = {("com.microsoft", "NhwcConv", 1)}


class Unwritable(Exception):
    """The nodes cannot run outside their model."""


@dataclass(frozen=True)
class Fragment:
    """`nodes`, from `inputs` to `outputs`; then one more with the shapes of `measured`.

    `stands_for` maps new values to old ones. Nodes after a new one read it in place of the old.
    """

    inputs: Mapping[ir.Value, onnx.TypeProto]
    nodes: Sequence[ir.Node]
    outputs: Sequence[ir.Value]
    measured: Sequence[ir.Value] = ()
    spelled: Mapping[ir.Node, Definition] = field(default_factory=dict)
    seeds: Mapping[ir.Node, int] = field(default_factory=dict)
    stands_for: Mapping[ir.Value, ir.Value] = field(default_factory=dict)


def input_name(position: int) -> str:
    return f"x{position}"


def is_plain(dtype: ir.DataType | None) -> bool:
    """Whether the type is one of real numbers, which can be drawn, stored and fed."""
    return dtype is not None and (dtype.numpy().kind in "fiub" or is_narrow(dtype.numpy()))


def has_basic_kernels(dtype: ir.DataType | None) -> bool:
    """Whether ONNX Runtime is sure to have Identity and Shape for tensors of the type."""
    return dtype is not None and not (is_narrow(dtype.numpy()) and dtype.bitwidth <= 8)


def tensor_type(dtype: ir.DataType) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    proto.tensor_type.elem_type = int(dtype)
    return proto


def declared_type(value: ir.Value) -> onnx.TypeProto:
    """The type of an input, without its sizes."""
    proto = onnx.TypeProto()
    if value.type is not None:
        ir.serde.serialize_type_into(proto, value.type)
        restore_map(proto)
    return proto


class Fragments:
    """Writes fragments of one model."""

    def __init__(self, model: ir.Model, shapes: Shapes, lab: Lab) -> None:
        self.model, self.shapes, self.lab = model, shapes, lab
        self.functions = [
            ir.serde.serialize_function(f, create_value_info=False)
            for f in model.functions.values()
        ]

    def program(self, fragment: Fragment) -> Program:
        """The fragment with its weights as inputs, to be mapped rather than copied."""
        writer = _Writer(self, fragment, feed_weights=True)
        serialized = writer.write().SerializeToString()
        jitterable, random = tuple(writer.jitterable), bool(fragment.seeds)
        program = Program(serialized, writer.weights, jitterable, random, writer.prepacked)
        return replace(program, notes_shapes=bool(fragment.measured))

    def standalone(self, fragment: Fragment, feeds: Mapping[str, Stored]) -> onnx.ModelProto:
        """The fragment with its weights inside, for inputs of the shapes of `feeds`."""
        model = _Writer(self, fragment, feed_weights=False).write()
        graph = model.graph
        for info in graph.input:
            if info.type.HasField("tensor_type"):
                dtype = info.type.tensor_type.elem_type
                info.type.CopyFrom(
                    onnx.helper.make_tensor_type_proto(dtype, feeds[info.name].shape)
                )
        for position, (info, value) in enumerate(zip(graph.output, fragment.outputs, strict=True)):
            graph.node.add(op_type="Identity", input=[info.name], output=[f"y{position}"])
            info.name = f"y{position}"
            if (dtype := self.shapes.dtype(value)) is not None:
                shape = self.shapes.shape(value)
                sizes = None if shape is None else [None] * len(shape)
                info.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, sizes))
        return model

    def whole(
        self,
        spelled: Mapping[ir.Node, Definition],
        seeds: Mapping[ir.Node, int],
        measured: Sequence[ir.Value] | None = None,
    ) -> Program:
        """The main graph, or with `measured` only the shapes of those values."""
        graph = self.model.graph
        inputs = {value: declared_type(value) for value in graph.inputs}
        outputs = list(graph.outputs) if measured is None else []
        nodes = [node for node in graph if constant_tensor(node.outputs[0]) is None]
        program = self.program(Fragment(inputs, nodes, outputs, measured or (), spelled, seeds))
        defaults = {
            input_name(at): self.lab.store_weight(value, value.const_value)
            for at, value in enumerate(graph.inputs)
            if value.const_value is not None
        }
        return replace(
            program,
            weights={**program.weights, **defaults},
            jitterable=(*program.jitterable, *defaults),
            input_names=self.input_names(),
        )

    def input_names(self) -> dict[str, str]:
        """What `whole` calls each input of the model."""
        return {
            value.name or "": input_name(at) for at, value in enumerate(self.model.graph.inputs)
        }


class _Writer:
    def __init__(self, source: Fragments, fragment: Fragment, *, feed_weights: bool) -> None:
        self.weights: dict[str, Stored] = {}
        self.prepacked: dict[str, Stored] = {}
        self.jitterable: list[str] = []
        self._source, self._fragment, self._feed_weights = source, fragment, feed_weights
        self._proto = onnx.ModelProto()
        self._names: dict[ir.Value, str] = {}
        self._constants: dict[tuple[ir.Value, bool], str] = {}
        self._count = 0
        self._domains = {""}

    def write(self) -> onnx.ModelProto:
        fragment, graph = self._fragment, self._proto.graph
        graph.name = "fragment"
        for position, (value, type_) in enumerate(fragment.inputs.items()):
            self._names[value] = input_name(position)
            graph.input.add(name=input_name(position), type=type_)
        self._nodes(graph, fragment.nodes)
        self._outputs(graph, fragment.outputs, fragment.nodes)
        if fragment.measured:
            add_shapes_output(graph, list(map(self._read, fragment.measured)), "shapes")
        self._header()
        return self._proto

    def _header(self) -> None:
        model = self._source.model
        self._proto.ir_version = min(model.ir_version, _NEWEST_IR_VERSION)
        if any(function.domain in self._domains for function in self._source.functions):
            self._proto.functions.extend(self._source.functions)
            self._domains.update(model.opset_imports)
        for domain in sorted(self._domains):
            version = model.opset_imports.get(domain, 1 if domain else 13)
            self._proto.opset_import.add(domain=domain, version=version)

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def _emit(self, graph: onnx.GraphProto, op_type: str, source: str) -> str:
        name = self._fresh()
        graph.node.add(op_type=op_type, input=[source], output=[name])
        return name

    def _outputs(
        self, graph: onnx.GraphProto, values: Iterable[ir.Value], nodes: Iterable[ir.Node]
    ) -> None:
        unclaimed = {v for n in nodes if n not in self._fragment.spelled for v in n.outputs}
        for value in values:
            name = self._read(value)
            direct = value in unclaimed or self._lacks_identity(value)
            graph.output.add(name=name if direct else self._emit(graph, "Identity", name))
            unclaimed.discard(value)

    def _lacks_identity(self, value: ir.Value) -> bool:
        dtype = self._source.shapes.dtype(value)
        return dtype is not None and not has_basic_kernels(dtype)

    def _nodes(self, graph: onnx.GraphProto, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            if node in self._fragment.spelled:
                self._spell(graph, node, self._fragment.spelled[node])
            else:
                self._node(graph, node)

    def _node(self, graph: onnx.GraphProto, node: ir.Node) -> None:
        inputs = [self._operand(node, position) for position in range(len(node.inputs))]
        proto = graph.node.add(op_type=node.op_type, input=inputs)
        if node.domain:
            proto.domain, proto.overload = node.domain, node.overload
            self._domains.add(node.domain)
        for attribute in node.attributes.values():
            self._attribute(proto.attribute.add(), attribute)
        if node in self._fragment.seeds and "seed" not in node.attributes:
            seed = self._fragment.seeds[node]
            proto.attribute.append(
                onnx.helper.make_attribute(
                    "seed", seed if node.op_type == "Dropout" else float(seed)
                )
            )
        for value in node.outputs:
            self._names[value] = "" if value.name == "" else self._fresh()
            proto.output.append(self._names[value])
            if value in self._fragment.stands_for:
                self._names[self._fragment.stands_for[value]] = self._names[value]

    def _operand(self, node: ir.Node, position: int) -> str:
        if (value := node.inputs[position]) is None:
            return ""
        is_prepacked = (node.domain, node.op_type, position) in _PREPACKED_INPUTS
        if not (is_prepacked and self._feed_weights) or (tensor := constant_tensor(value)) is None:
            return self._read(value, node.op_type in _ARITHMETIC and bool(self._fragment.outputs))
        name = self._fresh()
        self.prepacked[name] = self._source.lab.store_weight(value, tensor)
        proto = self._proto.graph.initializer.add(name=name, data_type=int(tensor.dtype))
        proto.dims.extend(tensor.shape.numpy())
        proto.data_location = onnx.TensorProto.EXTERNAL
        proto.external_data.add(key="location", value=name)
        return name

    def _attribute(self, proto: onnx.AttributeProto, attribute: ir.Attr) -> None:
        if attribute.is_ref():
            raise Unwritable(f"{attribute.name} is set by the function's caller")
        if attribute.type is ir.AttributeType.GRAPH:
            proto.name, proto.type = attribute.name, onnx.AttributeProto.GRAPH
            self._body(proto.g, attribute.as_graph())
        else:
            ir.serde.serialize_attribute_into(proto, attribute)
            if attribute.type is ir.AttributeType.TENSOR:
                proto.t.ClearField("name")

    def _body(self, proto: onnx.GraphProto, body: ir.Graph) -> None:
        proto.name = "body"
        for value in body.inputs:
            self._names[value] = self._fresh()
            info = proto.input.add(name=self._names[value])
            if value.type is not None:
                ir.serde.serialize_type_into(info.type, value.type)
                if value.shape is not None:
                    ir.serde.serialize_shape_into(info.type, value.shape)
        self._nodes(proto, body)
        self._outputs(proto, body.outputs, body)

    def _spell(self, graph: onnx.GraphProto, node: ir.Node, known: Definition) -> None:
        builder = Builder(self._source.model, self._source.shapes)
        try:
            results = list(known.function(builder, node))
            drafts = set(builder._drafts)
            spelled, _ = upstream(filter(None, results), lambda value: value.producer() in drafts)
            self._nodes(graph, spelled)
            for output, result in zip(node.outputs, results, strict=False):
                if result is not None:
                    self._names[output] = self._read(result)
        except Decline as decline:
            raise Unwritable(f"the definition of {known.name} declined: {decline}") from None
        finally:
            detach(builder._drafts)

    def _read(self, value: ir.Value, is_weight: bool = False) -> str:
        if value in self._names:
            return self._names[value]
        tensor = constant_tensor(value)
        if tensor is None:
            raise Unwritable(f"nothing computes {value.name!r}")
        large = tensor.nbytes > INLINE_BYTES
        is_weight = tensor.dtype in _FLOATS and (large or (is_weight and not _is_round(tensor)))
        if (value, is_weight) not in self._constants:
            name = self._constants[value, is_weight] = self._fresh()
            if self._feed_weights and (is_weight or large) and is_plain(tensor.dtype):
                self._proto.graph.input.add(name=name, type=tensor_type(tensor.dtype))
                self.weights[name] = self._source.lab.store_weight(value, tensor)
                if is_weight:
                    self.jitterable.append(name)
            else:
                self._embed(name, tensor)
        return self._constants[value, is_weight]

    def _embed(self, name: str, tensor: ir.TensorProtocol) -> None:
        proto = self._proto.graph.initializer.add(name=name, data_type=int(tensor.dtype))
        proto.dims.extend(tensor.shape.numpy())
        if tensor.dtype is ir.DataType.STRING:
            proto.string_data.extend(ir.serde.serialize_tensor(tensor).string_data)
        else:
            proto.raw_data = tensor.tobytes()


def _is_round(tensor: ir.TensorProtocol) -> bool:
    """A number such as 0.5 has no rounding error, and jittering it would excuse a wrong size."""
    return tensor.size == 1 and (float(tensor.numpy().item()) * 16).is_integer()
