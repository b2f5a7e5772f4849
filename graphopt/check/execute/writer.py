"""Writing a side as a model of its own. Values are numbered, so equal sides give equal bytes."""

from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir

from graphopt.check.claim import Side
from graphopt.check.definitions import Decomposition
from graphopt.check.execute.context import Context, is_plain
from graphopt.files.normalize import names_its_ports
from graphopt.files.walk import bodies
from graphopt.graph.builder import Builder, detach
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import measured_for_a_resize, nested, upstream
from graphopt.graph.decline import Decline
from graphopt.graph.shapes.facts import static
from graphopt.ort.arrays import END_OF_SHAPE, INLINE_BYTES, Stored, is_narrow
from graphopt.ort.session import Program

_NEWEST_IR_VERSION = 13
_JOINED_SHAPES = 256


class Unwritable(Exception):
    """The nodes cannot run outside their model."""


def has_basic_kernels(dtype: ir.DataType | None) -> bool:
    """Whether ONNX Runtime is sure to have Identity and Shape for tensors of the type."""
    return dtype is not None and not (is_narrow(dtype.numpy()) and dtype.bitwidth <= 8)


def add_shapes_output(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """All shapes go in one output, since ONNX Runtime takes quadratic time over many."""
    output, end, parts = "graphopt.shapes", "graphopt.shapes/end", []
    graph.initializer.append(onnx.helper.make_tensor(end, ir.DataType.INT64, [1], [END_OF_SHAPE]))
    for number, name in enumerate(names):
        graph.node.add(op_type="Shape", input=[name], output=[f"{output}/{number}"])
        parts += [f"{output}/{number}", end]
    starts = range(0, len(parts), _JOINED_SHAPES)
    groups = {f"{output}/from{at}": parts[at : at + _JOINED_SHAPES] for at in starts}
    for name, group in (*groups.items(), (output, list(groups))):
        graph.node.append(onnx.helper.make_node("Concat", group, [name], axis=0))
    graph.output.add(name=output)


def set_seed(node: onnx.NodeProto, seed: int) -> None:
    if all(attribute.name != "seed" for attribute in node.attribute):
        number = seed if node.op_type == "Dropout" else float(seed)
        node.attribute.append(onnx.helper.make_attribute("seed", number))


class Writer:
    """Large weights become inputs, to be mapped rather than copied, unless `weights` says:

    "constant": they are constants that stay in their files, so the deployed kernels are chosen.
    "inside": they are in the model.
    With `defined`, every operator that has a definition is decomposed, and not only those that
    have no kernel.
    """

    def __init__(
        self, side: Side, context: Context, *, weights: str = "fed", defined: bool = False
    ):
        self.side, self.context, self.proto = side, context, onnx.ModelProto()
        self._weights, self._defined = weights, defined
        self._fed: dict[str, Stored] = {}
        self._constants: dict[str, Stored] = {}
        self._names: dict[ir.Value, str] = {}
        self._count = 0
        self._domains = {""}
        # ONNX Runtime has to know the ranks of these, and cannot always infer them.
        self._ranked = set(measured_for_a_resize(nested(side.nodes)))
        self._resizes = any(node.op_type == "Resize" for node in nested(side.nodes))
        scans = (node for node in nested(side.nodes) if node.op_type == "Scan")
        self._ranked.update(v for node in scans for body in bodies(node) for v in body.outputs)

    def program(self) -> Program:
        side, graph = self.side, self.proto.graph
        graph.name = "side"
        names = {name: f"x{position}" for position, name in enumerate(side.inputs)}
        for (name, value), type_ in zip(side.inputs.items(), side.types, strict=True):
            self._names[value] = names[name]
            known = self._type_of_sizes(value) or self._ranked_type(value)
            graph.input.add(name=names[name], type=known or type_)
            if value.const_value is not None:
                self._fed[names[name]] = self.context.store_weight(value, value.const_value)
        self._nodes(graph, side.nodes)
        self._outputs(graph, side.outputs)
        if side.measured:
            add_shapes_output(graph, list(map(self.read, side.measured)))
        self._header()
        return Program(
            self.proto.SerializeToString(),
            self._fed,
            random=bool(side.seeds),
            constants=self._constants,
            input_names=names,
            notes_shapes=bool(side.measured),
        )

    def decomposition(self, node: ir.Node) -> Decomposition | None:
        """What stands in for `node`, if anything does."""
        known = self.context.definitions.of(node, stand_in=not self._defined)
        return known.function if known else None

    def compute(self, graph: onnx.GraphProto, node: ir.Node, inputs: list[str]) -> list[str]:
        """Write `node` on `inputs`, and return the names of its results."""
        proto = graph.node.add(op_type=node.op_type, input=inputs)
        if node.domain:
            proto.domain, proto.overload = node.domain, node.overload
            self._domains.add(node.domain)
        for attribute in node.attributes.values():
            self._attribute(proto.attribute.add(), attribute, node)
        if node in self.side.seeds:
            set_seed(proto, self.side.seeds[node])
        proto.output.extend("" if value.name == "" else self.fresh() for value in node.outputs)
        return list(proto.output)

    def emit(self, graph: onnx.GraphProto, op_type: str, *inputs: str, **settings: int) -> str:
        node = graph.node.add(op_type=op_type, input=inputs, output=[name := self.fresh()])
        for key, number in settings.items():
            node.attribute.add(name=key, type=onnx.AttributeProto.INT, i=number)
        return name

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def read(self, value: ir.Value, is_prepacked: bool = False) -> str:
        if value not in self._names:
            if (tensor := constant_tensor(value)) is None:
                raise Unwritable(f"nothing computes {value.name!r}")
            self._names[value] = self._constant(value, tensor, is_prepacked)
        return self._names[value]

    def _constant(self, value: ir.Value, tensor: ir.TensorProtocol, is_prepacked: bool) -> str:
        name, graph = self.fresh(), self.proto.graph
        is_large = tensor.nbytes > INLINE_BYTES and is_plain(tensor.dtype)
        is_fed = self._weights == "fed" or value in self.side.fed
        if is_large and is_fed and not is_prepacked:
            shape = None if self._weights == "fed" else tensor.shape.numpy()
            graph.input.add(name=name, type=onnx.helper.make_tensor_type_proto(tensor.dtype, shape))
            self._fed[name] = self.context.store_weight(value, tensor)
            return name
        proto = graph.initializer.add(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        if is_large and self._weights != "inside":
            self._constants[name] = self.context.store_bytes(value, tensor)
            proto.data_location = onnx.TensorProto.EXTERNAL
            proto.external_data.add(key="location", value=name)
        elif tensor.dtype is ir.DataType.STRING:
            proto.string_data.extend(ir.serde.serialize_tensor(tensor).string_data)
        else:
            proto.raw_data = tensor.tobytes()
        return name

    def _header(self) -> None:
        model = self.side.model
        self.proto.ir_version = min(model.ir_version, _NEWEST_IR_VERSION)
        if any(domain in self._domains for domain, _, _ in model.functions):
            for function in model.functions.values():
                ir.serde.serialize_function_into(
                    self.proto.functions.add(), function, create_value_info=False
                )
            self._domains.update(model.opset_imports)
        for domain in sorted(self._domains):
            version = model.opset_imports.get(domain, 1 if domain else 13)
            self.proto.opset_import.add(domain=domain, version=version)

    def _outputs(self, graph: onnx.GraphProto, values: Iterable[ir.Value]) -> None:
        unclaimed = {name for node in graph.node for name in node.output}
        for value in values:
            name, dtype = self.read(value), self.side.shapes.dtype(value)
            is_direct = name in unclaimed or not (dtype is None or has_basic_kernels(dtype))
            output = name if is_direct else self.emit(graph, "Identity", name)
            graph.output.add(name=output, type=self._ranked_type(value))
            unclaimed.discard(name)

    def _nodes(self, graph: onnx.GraphProto, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            if decomposition := self.decomposition(node):
                results = self.decompose(graph, node, decomposition)
            else:
                known = self.context.definitions.of(node, stand_in=False)
                packed = known.prepacked if known else ()
                inputs = [
                    self.read(v, at in packed) if v else "" for at, v in enumerate(node.inputs)
                ]
                results = self.compute(graph, node, inputs)
            for value, name in zip(node.outputs, results, strict=False):
                self._names[value] = self._names[self.side.stands_for.get(value, value)] = name
                if type_ := self._ranked_type(self.side.stands_for.get(value, value)):
                    graph.value_info.add(name=name, type=type_)

    def _ranked_type(self, value: ir.Value) -> onnx.TypeProto | None:
        if value not in self._ranked:
            return None
        dtype, shape = self.side.shapes.dtype(value), self.side.shapes.shape(value)
        if dtype is None or shape is None:
            return None
        return onnx.helper.make_tensor_type_proto(dtype, [None] * len(shape))

    def _type_of_sizes(self, value: ir.Value) -> onnx.TypeProto | None:
        """ONNX Runtime takes a Resize's sizes for none unless it knows how many there are."""
        dtype, shape = self.side.shapes.dtype(value), static(self.side.shapes.shape(value))
        if self._resizes and dtype is ir.DataType.INT64 and shape is not None and len(shape) < 2:
            return onnx.helper.make_tensor_type_proto(dtype, shape)
        return None

    def decompose(
        self, graph: onnx.GraphProto, node: ir.Node, decomposition: Decomposition
    ) -> list[str]:
        builder = Builder(self.side.model, self.side.shapes)
        try:
            results = list(decomposition(builder, node))
            drafts = set(builder._drafts)
            nodes, _ = upstream(filter(None, results), lambda value: value.producer() in drafts)
            self._nodes(graph, nodes)
            return [self.read(result) if result else "" for result in results]
        except Decline as decline:
            raise Unwritable(f"the definition of {node.op_type} declined: {decline}") from None
        finally:
            detach(builder._drafts)

    def _attribute(self, proto: onnx.AttributeProto, attribute: ir.Attr, owner: ir.Node) -> None:
        if attribute.is_ref():
            raise Unwritable(f"{attribute.name} is set by the function's caller")
        if attribute.type is ir.AttributeType.GRAPH and not names_its_ports(owner):
            proto.name, proto.type = attribute.name, onnx.AttributeProto.GRAPH
            self._body(proto.g, attribute.as_graph())
        else:
            ir.serde.serialize_attribute_into(proto, attribute)
            if attribute.type is ir.AttributeType.TENSOR:
                proto.t.ClearField("name")
            elif attribute.type is ir.AttributeType.GRAPH:
                self._foreign_body(proto.g, attribute.as_graph())

    def _body(self, proto: onnx.GraphProto, body: ir.Graph) -> None:
        proto.name = "body"
        for value in body.inputs:
            self._names[value] = self.fresh()
            info = proto.input.add(name=self._names[value])
            if value.type is not None:
                ir.serde.serialize_type_into(info.type, value.type)
                if value.shape is not None:
                    ir.serde.serialize_shape_into(info.type, value.shape)
        self._nodes(proto, self.side.bodies.get(body, body))
        self._outputs(proto, body.outputs)

    def _foreign_body(self, proto: onnx.GraphProto, body: ir.Graph) -> None:
        """Its ports keep their names and declarations."""
        for part in ("node", "initializer", "value_info"):
            proto.ClearField(part)
        self._names.update((value, value.name or "") for value in body.inputs)
        self._nodes(proto, body)
        for value in body.outputs:
            if not value.is_graph_input():
                proto.node.add(op_type="Identity", input=[self.read(value)], output=[value.name])
