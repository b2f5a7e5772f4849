"""A decoder's attention as GroupQueryAttention, which can append to its cache in place.

That operator reads only lengths, and would give wrong tokens for a batch padded on the left. So it
is told that every place is filled, and gets the model's own mask as a bias and its own angles as
tables. It then computes what Attention did, whatever the mask, the window and the positions.

step      what all layers of one step share: lengths, the bias and the angles
layers    one layer's operands
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphopt import Decline, Node, Pass, Phase, Replacement, Rewrite, Rewriter, Value, graph_rule
from graphopt.toolkit import ORT_DOMAIN, DecoderPorts, counted

from ..common.naming import operator_of
from ..common.uses import readers
from .layers import grouped
from .step import Step


@graph_rule
def cache_in_place(rw: Rewriter) -> Iterator[Replacement]:
    """All layers or none, since a server shares either all of its buffers or none."""
    ports = DecoderPorts.of(rw) if rw.options.for_generation else None
    if rw.graph is not rw.model.graph or ports is None or ports.is_updated_in_place():
        return
    try:
        layers = list(dict.fromkeys(_layer_of(rw, *cache) for cache in ports.caches.items()))
        _require_kernel(rw)
        step, replace = Step(rw, ports), dict[Value, Value]()
        for layer in layers:
            replace |= grouped(rw, layer, step)
        replace |= step.measured_by_the_mask()
    except Decline as decline:
        kept = "decoder keeps its attention, and copies its cache in each step"
        yield Decline(f"{kept}: {decline.reason}", hint=True)
        return
    note = f"{counted(len(layers), 'layer')} can update the cache in place"
    yield Rewrite(replace, in_place=True, note=note)


def _require_kernel(rw: Rewriter) -> None:
    """In the ONNX Runtime that checks. Older ones ignore the positions of a prompt."""
    x, past = np.zeros((1, 1, 8), np.float32), np.zeros((1, 1, 0, 8), np.float32)
    lengths = np.zeros(1, np.int32), np.int32(1), *[None] * 9, np.ones(1, np.int32)
    heads: dict[str, Any] = {"domain": ORT_DOMAIN, "num_heads": 1, "kv_num_heads": 1, "outputs": 3}
    try:
        rw.evaluate(rw.node("GroupQueryAttention", x, x, x, past, past, *lengths, **heads).outputs)
    except Decline:
        raise Decline("it takes ONNX Runtime 1.32 or later to honour a mask in place") from None


def _layer_of(rw: Rewriter, past: Value, present: Value) -> Node:
    layer = present.producer()
    assert layer is not None
    others = [n for n in (*readers(past), *readers(present)) if n.op_type != "Shape"]
    if (layer.domain, layer.op_type) != ("", "Attention") or past not in layer.inputs[4:6]:
        cause = "lies in a branch" if layer.op_type == "If" else "was not fused with its attention"
        raise Decline(f"the update of '{present.name}' {cause}")
    if strangers := [node for node in others if node is not layer]:
        raise Decline(f"the {operator_of(strangers[0])} '{strangers[0].name}' reads the cache too")
    if rw.is_kept(layer):
        raise Decline(f"`--keep` names '{layer.name}'")
    return layer


CACHE_IN_PLACE = Pass(
    "cache-in-place",
    [cache_in_place],
    description="Under --for-generation, write a decoder's attention as GroupQueryAttention",
    phase=Phase.LAYOUT,
    once=True,
)
