"""Layers that work token by token, run on the real tokens of a padded batch alone.

masks        what attention adds to its scores
score_bound  whether a mask of -10,000 is enough to hide one
needs        the values of which no other token is read
packing      the nodes that gather the tokens, and spread them out again
"""

from collections.abc import Iterator

from graphopt import Decline, Node, Pass, Phase, Replacement, Rewrite, Rewriter, Value, graph_rule
from graphopt.toolkit import counted, operand

from ..common.naming import operator_of
from .masks import Masks, sources
from .needs import Needs
from .packing import Packing

_OPSET = 14


@graph_rule
def skip_padding(rw: Rewriter) -> Iterator[Replacement]:
    if rw.graph is not rw.model.graph or rw.opset < _OPSET:
        return
    shapes = (shape for shape in map(rw.shapes.shape, rw.graph.inputs) if shape and shape[0])
    for batch in dict.fromkeys(shape[0] for shape in shapes):
        masks = Masks(rw, batch)
        hints = [_too_weak(*found) for found in masks.weak.items()][-1:]
        if masks.found:
            length = rw.shape([*masks.found.values()][-1].bias)[-1]
            needs = Needs(rw, masks, batch, length)
            results = (node.outputs[0] for node in needs.attentions)
            obstacles = [needs.obstacles[y] for y in results if y in needs.obstacles]
            hints = hints or [_explained(rw, each) for each in obstacles[-1:] if not _packs(each)]
            if any(map(needs.spares_queries, needs.attentions)):
                yield _rewrite(needs, Packing(rw, needs, batch, length))
        yield from hints
        if masks.found:
            return


def _rewrite(needs: Needs, packing: Packing) -> Rewrite | None:
    if not (products := sum(node.op_type == "MatMul" for node in packing.packed)):
        return None
    read = [mask.bias for mask in needs.attentions.values()]
    read += [gate.value for gate in needs.gates.values()]
    shared = [node for node in (*sources(read)[0], *packing.changed) if node.graph]
    note = f"padded tokens are skipped in {counted(products, 'matrix product')}"
    return Rewrite(packing.draft(), shared=shared, note=note)


def _packs(obstacle: Node | Value) -> bool:
    """Whether an earlier run has skipped the padding."""
    if not isinstance(obstacle, Node) or obstacle.op_type != "GatherND":
        return False
    return any(node.op_type == "NonZero" for node in sources([operand(obstacle, 1)])[0])


def _too_weak(node: Node, number: float) -> Decline:
    cause = f"they may show through its mask of {number:g}"
    return Decline(f"{_reads_padding(node)}: {cause}", hint=True)


def _reads_padding(node: Node) -> str:
    return f"node, the {operator_of(node)} '{node.name}', keeps padded tokens from being skipped"


def _explained(rw: Rewriter, obstacle: Node | Value) -> Decline:
    if isinstance(obstacle, Node):
        return Decline(f"{_reads_padding(obstacle)}: it reads them", hint=True)
    found = f"output, '{obstacle.name}', has values for padded tokens"
    if rw.options.skip_padding:
        return Decline(f"{found} on an inner axis; cut it off with `--outputs`", hint=True)
    gain = "`--skip-padding` makes them zero and skips their work: up to 2x if half are padding"
    return Decline(f"{found}; {gain}", hint=True, flags="--skip-padding")


SKIP_PADDING = Pass(
    "skip-padding",
    [skip_padding],
    description="Run the layers that work token by token on the real tokens of a batch alone",
    phase=Phase.LAYOUT,
    needs=lambda options, _: _OPSET if options.skip_padding else None,
    once=True,
)
