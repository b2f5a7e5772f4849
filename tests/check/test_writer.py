from contextlib import closing

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.check.claim import Side
from graphopt.check.execute.context import Context
from graphopt.check.execute.writer import Writer
from graphopt.files.load import load
from graphopt.graph.shapes import Shapes

PRODUCT = """<ir_version: 8, opset_import: ["": 17]>
g (float[2,128] x) => (float[2,128] y) { y = MatMul(x, w) }"""


@pytest.mark.parametrize(("prepacked", "fed", "constant"), [([], 1, 0), ([1], 0, 1)])
def test_a_large_weight_is_fed_unless_its_kernel_prepacks_it(prepacked, fed, constant):
    proto = onnx.parser.parse_model(PRODUCT)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(128, dtype="f4"), "w"))
    known = graphopt.definition("MatMul", prepacked=prepacked)(lambda rw, node: node.outputs)
    model, context = load(proto), Context("cpu", 0, [known])
    with closing(context.scratch):
        program = Writer(Side.whole(model, Shapes(model)), context).program()
    assert (len(program.weights), len(program.constants)) == (fed, constant)
