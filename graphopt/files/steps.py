"""The inputs of one step of a decoder, under the names that `transformers` gives them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphopt.base.types import Array

TOKENS = ("input_ids", "decoder_input_ids")
STATES, STATES_MASK = "encoder_hidden_states", "encoder_attention_mask"
BRANCH = "use_cache_branch"


class Port(NamedTuple):
    """An open size is None."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]


def present_of(name: str) -> str | None:
    """The output that a cache input takes over."""
    present, found = re.subn(r"^past(_key_values)?(?=[._])", "present", name)
    return present if found else None


def step_feeds(
    ports: Mapping[str, Port], tokens: Array, mask: Array, seen: int, known: Mapping[str, Any]
) -> dict[str, Any]:
    """What is left out is neither `known` nor an input of any usual decoder.

    tokens, mask: the whole text so far, of which the caches hold `seen` tokens.
    known: an encoder's states and mask, and the caches by their output's name.
    """
    usual = {
        **dict.fromkeys(TOKENS, tokens[:, seen:]),
        **dict.fromkeys(("attention_mask", "decoder_attention_mask"), mask),
        "position_ids": (mask.cumsum(1) - 1).clip(0)[:, seen:],
        "token_type_ids": np.zeros_like(tokens[:, seen:]),
        "cache_position": np.arange(seen, tokens.shape[1]),
        BRANCH: np.array([seen > 0]),
        **known,
    }
    feeds = {}
    for name, port in ports.items():
        present = present_of(name)
        if (given := usual.get(present or name)) is not None:
            feeds[name] = np.ascontiguousarray(given, port.dtype)
        elif present:
            sizes = (size or 0 for size in port.shape[1:])
            feeds[name] = np.zeros((len(tokens), *sizes), port.dtype)
    return feeds
