"""Taking a decoder on from a sample, so that its caches can be judged by what they lead to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.files.ports import required_inputs
from graphopt.graph.shapes import Shapes
from graphopt.interface.caches import find_caches
from graphopt.ort.arrays import Feeds, fetch, is_float


@dataclass(frozen=True)
class Decoder:
    """`caches` has the position of the output that each input takes over, growing or not."""

    caches: Mapping[str, int]
    growing: str

    @staticmethod
    def of(model: ir.Model, shapes: Shapes) -> "Decoder | None":
        inputs, outputs = required_inputs(model), list(model.graph.outputs)
        grown = {past: outputs.index(new) for past, new in find_caches(model, shapes).items()}
        if not grown or len(grown) == len(outputs):
            return None
        caches = {past.name or "": at for past, at in grown.items()}
        # Keys of an encoder's states are handed on unchanged, in the same order as the others.
        offsets = {at - inputs.index(past) for past, at in grown.items()}
        first = next(iter(grown))
        for position, past in enumerate(inputs if len(offsets) == 1 else (), min(offsets)):
            ports = (past, outputs[position]) if 0 <= position < len(outputs) else ()
            if ports and all(_is_like(port, first) for port in ports):
                caches.setdefault(past.name or "", position)
        return Decoder(caches, first.name or "")

    def carried(self, feeds: Feeds, outputs: Sequence[Any]) -> dict[str, Any]:
        """The caches for the next step. An empty output leaves its input as it was."""
        return {
            name: outputs[at] if fetch(outputs[at]).size else feeds[name]
            for name, at in self.caches.items()
        }

    def following(self, feeds: Feeds, outputs: Sequence[Any]) -> dict[str, Any] | None:
        """The other inputs for the next step, which takes the likeliest token."""
        others = (fetch(each) for at, each in enumerate(outputs) if at not in self.caches.values())
        logits = next((each for each in others if is_float(each) and each.ndim in (2, 3)), None)
        given = {name: fetch(item) for name, item in feeds.items() if name not in self.caches}
        ids = next((n for n, x in given.items() if _are_integers(x) and x.ndim == 2), None)
        if logits is None or ids is None or not logits.size:
            return None
        tokens = given[ids].shape[1]
        total = max(
            (new for old, new in self._lengths(feeds, outputs) if new != old), default=tokens
        )
        last = logits if logits.ndim == 2 else logits[:, -1]
        chosen = last.argmax(-1)[:, None].astype(given[ids].dtype)
        return {name: _advanced(item, tokens, total) for name, item in given.items()} | {
            ids: chosen
        }

    def _lengths(self, feeds: Feeds, outputs: Sequence[Any]) -> list[tuple[int, int]]:
        shapes = feeds[self.growing].shape, outputs[self.caches[self.growing]].shape
        return list(zip(*shapes, strict=False))


def _is_like(port: ir.Value, cache: ir.Value) -> bool:
    return port.type == cache.type and len(port.shape or ()) == len(cache.shape or ())


def _are_integers(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind in "iu"


def _advanced(item: Any, tokens: int, total: int) -> Any:
    """A flag is set, a mask grows by one, and positions go on from their last."""
    if not isinstance(item, np.ndarray) or not item.size:
        return item
    if item.dtype == bool and item.size == 1 and item.ndim < 2:
        return np.ones_like(item)
    if not item.ndim or item.ndim > 2:
        return item
    last: Array = item[..., -1:]
    counts = _are_integers(item) and item.shape[-1] == tokens
    if item.shape[-1] == total and np.isin(item, (0, 1)).all() and item.any():
        is_position = counts and tokens == 2 and (item == (0, 1)).all()
        if not is_position:
            return np.concatenate([item, np.ones_like(last)], axis=-1)
    is_counting = item.any() or total == 1  # Token types stay at zero.
    return last + is_counting if counts else item
