"""What many tests need: `graphopt.testing`, with a short name for its most used assertion."""

import copy

import onnx_ir as ir

import graphopt
from graphopt.testing import assert_preserves_meaning as optimized
from graphopt.testing import assert_same_outputs, normal, operators, parse, random_feeds, run

__all__ = [
    "assert_same_outputs",
    "normal",
    "operators",
    "optimized",
    "parse",
    "propose",
    "random_feeds",
    "run",
]


def propose(old, new, **options):
    """The verdict on replacing all of `old` with `new`, in one rewrite."""

    @graphopt.graph_rule
    def swap(rw):
        if rw.graph is rw.model.graph and rw.model not in offered:
            offered.append(rw.model)
            results = rw.inline(ir.from_proto(copy.deepcopy(new)).graph, rw.graph.inputs)
            yield dict(zip(rw.graph.outputs, results, strict=True))

    offered = []
    plugin = graphopt.Pass("swap", [swap])
    report = graphopt.optimize(old, plugins=[plugin], passes=["swap"], **options).report
    assert not report.problems
    [record] = report.rewrites
    return record, report
