"""The ports of a decoder with a cache, and logits for the last token of each row alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.files.ports import name_of, required_inputs
from graphopt.graph.builder import Builder
from graphopt.graph.reader import Reader
from graphopt.graph.shapes import Shapes, Size
from graphopt.interface.caches import find_caches
from graphopt.interface.padding import ATTENDING, attention_masks, is_looked_up
from graphopt.interface.wrapping import Promise, map_outputs

_END = np.iinfo(np.int64).max


@dataclass(frozen=True)
class DecoderPorts:
    """
    tokens: the ids, or their embeddings.
    mask: it covers the cache and this step's tokens. That of an encoder's states is another.
    caches: each past input, and its present output.
    """

    tokens: ir.Value
    mask: ir.Value | None
    caches: Mapping[ir.Value, ir.Value]

    @staticmethod
    def of(rw: Reader) -> "DecoderPorts | None":
        model, caches = rw.model, find_caches(rw.model, rw.shapes)
        shapes = {x: rw.shapes.shape(x) or () for x in required_inputs(model) if x not in caches}
        embeddings = [x for x, shape in shapes.items() if len(shape) == 3]
        ids = [x for x, shape in shapes.items() if len(shape) == 2 and is_looked_up(x)]
        if not caches or not (ids or embeddings):
            return None
        first = next((node for node in model.graph.all_nodes() if node.op_type in ATTENDING), None)
        masks = (x for x, nodes in attention_masks(model, rw.shapes).items() if first in nodes)
        return DecoderPorts([*ids, *embeddings][0], next(masks, None), caches)

    def is_updated_in_place(self) -> bool:
        """Whether the caches may be buffers of which only a part is filled."""
        readers = (node for past in self.caches for node in past.consumers())
        return any(node.op_type == "GroupQueryAttention" for node in readers)

    def logits(self, rw: Reader) -> list[ir.Value]:
        """The outputs with a vector for each token of this step, or for its last."""
        length = rw.shape(self.tokens)[1]
        name = self.tokens.shape and name_of(self.tokens.shape[1])

        def is_by_token(output: ir.Value) -> bool:
            derived, declared = list(rw.shapes.shape(output) or ()), list(output.shape or ())
            is_named_so = len(declared) == 3 and name and name_of(declared[1]) == name
            return bool(is_named_so) or (len(derived) == 3 and derived[1] in (length, 1))

        presents = set(self.caches.values())
        return [y for y in rw.model.graph.outputs if y not in presents and is_by_token(y)]

    def step_mask(self, rw: Builder, *, holds_to_cache: bool = False) -> ir.Value:
        """The mask's columns for this step, as booleans of [batch, tokens, 1].

        holds_to_cache: fail unless the mask is as long as the cache and the tokens together.
        """
        assert self.mask is not None
        count = rw.op.Gather(rw.op.Shape(self.tokens), [1])
        if holds_to_cache:
            past = next(iter(self.caches))
            axis = max(at for at, size in enumerate(rw.shape(past)) if isinstance(size, Size))
            lengths = rw.op.Concat(rw.op.Gather(rw.op.Shape(past), [axis]), count, axis=0)
            recent = rw.node("Split", self.mask, lengths, axis=1, outputs=2).outputs[1]
        else:
            recent = rw.op.Slice(self.mask, rw.op.Neg(count), [_END], [1])
        return rw.op.Unsqueeze(rw.op.Cast(recent, to=int(ir.DataType.BOOL)), axes=[2])


def last_real(rw: Builder, step_mask: ir.Value) -> ir.Value:
    """The place of each row's last real token, as [batch, 1, 1]. With none, its last place."""
    return rw.op.ArgMax(
        rw.op.Cast(step_mask, to=int(ir.DataType.INT32)), axis=1, select_last_index=1
    )


def keep_last_logits(model: ir.Model, ports: DecoderPorts) -> dict[str, Promise]:
    """Cut each output with a vector for every token down to that of the last real one."""
    rw = Builder(model, Shapes(model))
    outputs = [y for y in ports.logits(rw) if (rw.shapes.shape(y) or (0, 0))[1] != 1]
    if ports.mask is None or not outputs:
        drafts = {y: rw.op.Slice(y, [-1], [_END], [1]) for y in outputs}
    else:
        mask = ports.step_mask(rw, holds_to_cache=not ports.is_updated_in_place())
        places = last_real(rw, mask)
        drafts = {y: rw.op.GatherND(y, places, batch_dims=1) for y in outputs}
    promises: dict[str, Promise] = dict.fromkeys(
        (y.name or "" for y in outputs), partial(_last, ports.mask.name if ports.mask else None)
    )
    map_outputs(model, drafts)
    for new in drafts.values():
        if new.shape is not None:
            new.shape = ir.Shape([new.shape[0], 1, new.shape[2]])
    return promises


def _last(mask: str | None, feeds: Mapping[str, Array], logits: Array) -> Array:
    if mask is None:
        return logits[:, -1:]
    real = (np.flatnonzero(row[-logits.shape[1] :]) for row in feeds[mask])
    places = [each[-1] if each.size else -1 for each in real]
    return np.asarray(logits[np.arange(len(logits)), places, None])
