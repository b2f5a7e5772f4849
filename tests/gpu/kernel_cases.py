"""A node of each CUDA-only operator, in the forms that the passes write, and its definition."""

import numpy as np
import pytest
from graphopt_passes.targets.definitions.cuda import CUDA_DEFINITIONS

import graphopt
from tests.cuda_support import parse_cuda
from tests.support import normal

_NORM = "groups = 4, epsilon = 0.01, channels_last = 1"
_SKIPS = {"skip": "[2,5,7,24]", "broadcast-skip": "[2,1,1,24]", "flat-skip": "[2,24]"}
_AFFINE = {"gamma": normal(24), "beta": normal(24, seed=1)}


def _case(name, inputs, node, outputs="y", dtype="float", **weights):
    declared = ", ".join(f"{dtype}{one}" for one in inputs.split("; "))
    graph = f"g ({declared}) => ({outputs}) {{ {outputs} = com.microsoft.{node} }}"
    return pytest.param(parse_cuda(graph, **weights), id=f"{name}-{dtype}")


def _cases(dtype, stored):
    def case(*arguments, **weights):
        return _case(*arguments, dtype=dtype, **weights)

    image = "[2,5,7,24] x"
    return [
        case(
            "conv",
            image,
            "NhwcConv <kernel_shape = [3,2], pads = [1,0,2,1], strides = [2,1]> (x, w, b)",
            w=normal(6, 3, 2, 24, dtype=stored),
            b=normal(6, dtype=stored),
        ),
        case(
            "grouped-conv",
            image,
            "NhwcConv <kernel_shape = [2,3], group = 4, dilations = [2,1]> (x, w)",
            w=normal(8, 2, 3, 6, dtype=stored),
        ),
        case("norm", image, f"GroupNorm <{_NORM}, activation = 0> (x, gamma, beta)", **_AFFINE),
        case("silu", image, f"GroupNorm <{_NORM}, activation = 1> (x, gamma, beta)", **_AFFINE),
        *(
            case(
                name,
                f"{image}; {skip} skip",
                f"SkipGroupNorm <{_NORM}, activation = 1> (x, gamma, beta, skip)",
                "y, total",
                **_AFFINE,
            )
            for name, skip in _SKIPS.items()
        ),
        case("gelu", "[2,3,2560] x", "BiasSplitGelu(x, b)", b=normal(2560, dtype=stored)),
    ]


KERNEL_CASES = [*_cases("float", np.float32), *_cases("float16", np.float16)]


def by_definition(model):
    """`model`, which is one node, as the reference definition of that node spells it."""
    [known] = [found for found in CUDA_DEFINITIONS if found.op_type == model.graph.node[0].op_type]

    @graphopt.rule(graphopt.op(known.op_type, domain=known.domain)(name="node"))
    def spell(rw, node):
        return known.function(rw, node)

    return with_rule(model, spell, provider="cpu").model


def with_rule(model, rule, **options):
    """Optimize by nothing but `rule`."""

    class Plugin:
        @graphopt.hookimpl
        def graphopt_passes(self):
            return [graphopt.Pass("tested", [rule])]

    return graphopt.optimize(model, passes=["tested"], plugins=[Plugin()], **options)
