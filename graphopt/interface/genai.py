"""The `genai_config.json` with which onnxruntime-genai serves a decoder."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphopt.files.hub import configuration
from graphopt.files.load import load
from graphopt.files.ports import required_inputs
from graphopt.graph.decline import Decline
from graphopt.graph.reader import Reader
from graphopt.graph.shapes import Shapes
from graphopt.interface.generation import DecoderPorts

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_USUAL_CONTEXT = 2048
_SEARCH_KEYS = ("do_sample", "repetition_penalty", "temperature", "top_k", "top_p")


def genai_files(path: Path) -> dict[str, str]:
    """For the model at `path`, with the settings of the files beside it."""
    model = load(path)
    settings = configuration(model, "config.json") | configuration(model, "generation_config.json")
    settings = {key: value for key, value in settings.items() if value is not None}
    try:
        described, is_in_place = describe(model)
    except Decline:
        return {}
    context = next((settings[key] for key in _CONTEXT_KEYS if key in settings), _USUAL_CONTEXT)
    ends = settings.get("eos_token_id", [])
    first_end = next(iter(ends if isinstance(ends, list) else [ends]), 0)
    described["decoder"]["filename"] = path.name
    described |= {
        "context_length": context,
        "bos_token_id": settings.get("bos_token_id", first_end),
        "eos_token_id": ends,
        "pad_token_id": settings.get("pad_token_id", first_end),
    }
    search = {key: settings[key] for key in _SEARCH_KEYS if key in settings}
    search |= {"max_length": context, "past_present_share_buffer": is_in_place}
    config = {"model": described, "search": search}
    return {"genai_config.json": json.dumps(config, indent=2) + "\n"}


def describe(model: ir.Model) -> tuple[dict[str, Any], bool]:
    """What the ports say, and whether the caches are updated in place."""
    rw = Reader(model, Shapes(model))
    ports = DecoderPorts.of(rw)
    if ports is None or rw.rank(ports.tokens) != 2 or not (logits := ports.logits(rw)):
        raise Decline("it is no decoder that takes token ids and caches, and gives logits")
    inputs = {"input_ids": ports.tokens, "attention_mask": ports.mask}
    for value in required_inputs(model):
        if value not in (*inputs.values(), *ports.caches):
            is_by_token = rw.dtype(value).is_integer() and rw.rank(value) == 2
            if not is_by_token or "position" not in (value.name or "") or len(inputs) > 2:
                raise Decline(f"it has nothing to feed the input '{value.name}' with")
            inputs["position_ids"] = value
    sizes = {rw.shape(past)[1::2] for past in ports.caches if rw.rank(past) == 4}
    vocabulary = (rw.shapes.shape(logits[0]) or logits[0].shape or [None])[-1]
    if len(sizes) != 1 or not all(isinstance(n, int) for n in (*min(sizes), vocabulary)):
        raise Decline("its caches are not all of one fixed number and size of heads")
    [(heads, depth)] = sizes
    decoder: dict[str, Any] = {
        "session_options": {"provider_options": []},
        "head_size": depth,
        "num_key_value_heads": heads,
        "num_hidden_layers": len(ports.caches) // 2,
        "inputs": {key: value.name for key, value in inputs.items() if value}
        | _patterns("past", ports.caches),
        "outputs": {"logits": logits[0].name} | _patterns("present", ports.caches.values()),
    }
    described = {"type": "decoder", "vocab_size": vocabulary, "decoder": decoder}
    return described, ports.is_updated_in_place()


def _patterns(kind: str, caches: Iterable[ir.Value]) -> dict[str, str]:
    names = [value.name or "" for value in caches]
    patterns = list(dict.fromkeys(re.sub(r"\d+", "%d", name, count=1) for name in names))
    numbered = {p.replace("%d", str(n)) for p in patterns for n in range(len(names) // 2)}
    if len(patterns) != 2 or numbered != set(names):
        raise Decline("its caches are not named by the number of their layer")
    return dict(zip((f"{kind}_key_names", f"{kind}_value_names"), patterns, strict=True))
