"""Models written as Python expressions: `model(op.Erf(x / 2) * x)`, with x from `given`."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from graphopt.testing import assert_does_not_fire
from tests.support import operators, optimized

FLOAT, HALF, DOUBLE, BOOL, INT64 = (
    TensorProto.FLOAT,
    TensorProto.FLOAT16,
    TensorProto.DOUBLE,
    TensorProto.BOOL,
    TensorProto.INT64,
)


def _binary(op_type):
    return (lambda a, b: _apply(op_type, a, b)), (lambda a, b: _apply(op_type, b, a))


@dataclass(eq=False)
class Term:
    """A node, or a graph input if it has a `shape`. Python floats take the type `dtype`."""

    name: str
    dtype: int
    operands: tuple = ()
    attributes: dict = field(default_factory=dict)
    shape: tuple | None = None

    __array_ufunc__ = None
    __add__, __radd__ = _binary("Add")
    __sub__, __rsub__ = _binary("Sub")
    __mul__, __rmul__ = _binary("Mul")
    __truediv__, __rtruediv__ = _binary("Div")
    __matmul__, __rmatmul__ = _binary("MatMul")

    def __pow__(self, power):
        return op.Pow(self, float(power))

    def __neg__(self):
        return op.Neg(self)

    def __getitem__(self, part):
        """A slice of the last axis."""
        return op.Slice(self, [part.start or 0], [part.stop or 1 << 62], [-1], [part.step or 1])

    def to(self, dtype):
        return op.Cast(self, to=dtype)

    def reshape(self, *shape):
        return op.Reshape(self, list(shape))

    def transpose(self, *perm):
        return op.Transpose(self, perm=perm)

    def mean(self, *axes, keepdims=1):
        return op.ReduceMean(self, list(axes), keepdims=keepdims)


def _apply(op_type, *operands, **attributes):
    types = [each.dtype for each in operands if isinstance(each, Term) and each.dtype != BOOL]
    return Term(op_type, attributes.get("to", types[0] if types else FLOAT), operands, attributes)


class _Operators:
    def __getattr__(self, op_type):
        return lambda *operands, **attributes: _apply(op_type, *operands, **attributes)


op = _Operators()


def given(name, *shape, dtype=FLOAT):
    return Term(name, dtype, shape=shape)


def model(*outputs, opset=23):
    graph, names = helper.make_graph([], "formula", [], []), {}

    def name_of(term, dtype):
        if not isinstance(term, Term):
            array = np.asarray(term)
            if array.dtype.kind == "f":
                array = array.astype(helper.tensor_dtype_to_np_dtype(dtype))
            graph.initializer.append(numpy_helper.from_array(array, f"c{len(graph.initializer)}"))
            return graph.initializer[-1].name
        if term not in names and term.shape is not None:
            names[term] = term.name
            graph.input.append(helper.make_tensor_value_info(term.name, term.dtype, term.shape))
        elif term not in names:
            inputs = [name_of(each, term.dtype) for each in term.operands]
            names[term] = f"v{len(names)}"
            graph.node.append(helper.make_node(term.name, inputs, [names[term]], **term.attributes))
        return names[term]

    for output in outputs:
        graph.output.add(name=name_of(output, None))
    imports = [helper.make_opsetid("", opset)]
    return onnx.shape_inference.infer_shapes(
        helper.make_model(graph, opset_imports=imports, ir_version=11)
    )


def fused(*outputs, **options):
    """The operators that are left of a formula, once it is optimized and compared."""
    return operators(optimized(model(*outputs), **options))


def declines(pass_name, reason, *outputs):
    """In a whole run on a formula, this pass proposes nothing, for this reason."""
    assert_does_not_fire(pass_name, model(*outputs), because=reason, passes=None, strict=True)


def named(**cases):
    return [pytest.param(case, id=name) for name, case in cases.items()]


def node_of(optimized_model, op_type):
    """The only node of `op_type`, and its attributes."""
    (node,) = [node for node in optimized_model.graph.node if node.op_type == op_type]
    return node, {each.name: helper.get_attribute_value(each) for each in node.attribute}
