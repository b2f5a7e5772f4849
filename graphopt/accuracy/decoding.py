"""Taking a decoder on from a sample, so that its caches can be judged by what they lead to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphopt.base.types import Array
from graphopt.ort.arrays import Feeds, fetch, is_float


class Step(NamedTuple):
    """What the exact model took and gave. Later steps leave out the caches."""

    feeds: Feeds
    outputs: Sequence[Any]


@dataclass(frozen=True)
class Decoder:
    """
    caches: the position of the output that each input takes over, growing or not.
    ids: the input that takes tokens.
    constant: the inputs that belong to an encoder, and are the same in every step.
    """

    caches: Mapping[str, int]
    growing: str
    ids: str | None
    constant: Sequence[str]

    def carried(self, feeds: Feeds, outputs: Sequence[Any]) -> dict[str, Any]:
        """The caches for the next step. An empty output leaves its input as it was."""
        return {
            name: outputs[at] if fetch(outputs[at]).size else feeds[name]
            for name, at in self.caches.items()
        }

    def logits(self, outputs: Sequence[Any]) -> Array | None:
        others = (fetch(each) for at, each in enumerate(outputs) if at not in self.caches.values())
        return next((x for x in others if is_float(x) and x.ndim in (2, 3) and x.size), None)

    def following(self, feeds: Feeds, outputs: Sequence[Any]) -> dict[str, Any] | None:
        """The other inputs for the next step, which takes the likeliest token."""
        given = {name: fetch(item) for name, item in feeds.items() if name not in self.caches}
        logits, ids = self.logits(outputs), self.ids
        if logits is None or ids is None or given[ids].ndim != 2:
            return None
        tokens = given[ids].shape[1]
        total = max(
            (new for old, new in self._lengths(feeds, outputs) if new != old), default=tokens
        )
        last = logits if logits.ndim == 2 else logits[:, -1]
        chosen = last.argmax(-1)[:, None].astype(given[ids].dtype)
        moving = (name for name in given if name not in self.constant)
        return given | {n: _advanced(given[n], tokens, total) for n in moving} | {ids: chosen}

    def _lengths(self, feeds: Feeds, outputs: Sequence[Any]) -> list[tuple[int, int]]:
        shapes = feeds[self.growing].shape, outputs[self.caches[self.growing]].shape
        return list(zip(*shapes, strict=False))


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
