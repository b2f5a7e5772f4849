"""Running CUDA's operators on the CPU, by decompositions that share nothing with the product's."""

import numpy as np
import onnx
import onnx.inliner

import graphopt
from tests.support import assert_same_outputs, parse, random_feeds

_FUNCTIONS = [
    """NhwcConv <auto_pad, dilations, group, kernel_shape, pads, strides> (x, w, b) => (y) {
        first = Einsum <equation = "nhwc->nchw"> (x)
        filters = Einsum <equation = "ohwi->oihw"> (w)
        planes = Conv <auto_pad: string = @auto_pad, dilations: ints = @dilations,
            group: int = @group, kernel_shape: ints = @kernel_shape, pads: ints = @pads,
            strides: ints = @strides> (first, filters, b)
        y = Einsum <equation = "nchw->nhwc"> (planes)
    }""",
    """GroupNorm <groups, epsilon, activation, channels_last> (x, gamma, beta) => (y) {
        wide = Cast <to = 1> (x)
        first = Einsum <equation = "nhwc->nchw"> (wide)
        planes = GroupNormalization <num_groups: int = @groups, epsilon: float = @epsilon>
            (first, gamma, beta)
        plain = Einsum <equation = "nchw->nhwc"> (planes)
        gate = Sigmoid(plain)
        silu = Mul(plain, gate)
        activation = Constant <value_int: int = @activation> ()
        is_silu = Cast <to = 9> (activation)
        chosen = Where(is_silu, silu, plain)
        y = CastLike(chosen, x)
    }""",
    """SkipGroupNorm <groups, epsilon, activation, channels_last>
            (x, gamma, beta, skip) => (y, total) {
        target = Constant <value_ints = [0, -1]> ()
        shape = Shape(x)
        channels = Shape(gamma)
        by_position = Concat <axis = 0> (target, channels)
        rows = Reshape(x, by_position)
        skip_rows = Reshape(skip, by_position)
        sums = Add(rows, skip_rows)
        total = Reshape(sums, shape)
        y = com.microsoft.GroupNorm <groups: int = @groups, epsilon: float = @epsilon,
            activation: int = @activation> (total, gamma, beta)
    }""",
    """BiasSplitGelu (x, bias) => (y) {
        biased = Add(x, bias)
        left, right = Split <axis = -1, num_outputs = 2> (biased)
        gate = Gelu(right)
        y = Mul(left, gate)
    }""",
]
_IMPORTS = 'opset_import: ["": 23, "com.microsoft": 1]'


def parse_cuda(graph, **weights):
    return parse(f"<ir_version: 11, {_IMPORTS}>{graph}", **weights)


def lowered(model):
    """`model`, of opset 23, in operators that the CPU has."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    header = f'<domain: "com.microsoft", {_IMPORTS}>'
    copy.functions.extend(onnx.parser.parse_function(header + text) for text in _FUNCTIONS)
    return onnx.inliner.inline_local_functions(copy)


def optimized_for_cuda(model, sizes=((2, 6, 10), (1, 8, 4)), **options):
    """The result, if nothing was rejected and it agrees with `model` in plain runs."""
    options = {"opset": 23} | options
    result = graphopt.optimize(model, target="ort-cuda", provider="cpu", **options)
    assert not result.report.problems
    refused = [record.reason for record in result.report.rewrites if record.verdict != "verified"]
    assert not refused, refused
    for chosen in sizes:
        assert_same_outputs(model, lowered(result.model), random_feeds(model, chosen))
    return result


def hints(result):
    return " | ".join(hint.message for hint in result.report.hints)


def attributes(model, op_type):
    [node] = [node for node in model.graph.node if node.op_type == op_type]
    return {found.name: onnx.helper.get_attribute_value(found) for found in node.attribute}


def integers(*values):
    return np.array(values, np.int64)
