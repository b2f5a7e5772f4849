"""Texts and recordings as a model's inputs: through its own processor, in padded batches."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.options import Options
from graphopt.base.types import Array
from graphopt.files import hub
from graphopt.files.feeds import FORMER_NAME, Feeds
from graphopt.files.ports import describe, is_fixed, required_inputs
from graphopt.files.steps import STATES, Port, present_of, step_feeds
from graphopt.files.texts import Text, read_texts

T = TypeVar("T")
Batch = Callable[[], Feeds]

_AUDIO = (".wav", ".wave", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
_TEXTS_AT_ONCE, _PROMPTS_AT_ONCE, _FEWEST_BATCHES, _MOST_BATCHES = 8, 4, 8, 128
_MOST_TOKENS, _MOST_SECONDS = 512, 30
_SYNONYMS = {"input_mask": "attention_mask", "segment_ids": "token_type_ids"}


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in _AUDIO


def ports_of(model: ir.Model) -> dict[str, Port]:
    """The tensors that a model needs, by the names that they have in its file."""
    return {
        value.meta.get(FORMER_NAME, value.name): Port(
            value.type.dtype.numpy(),
            tuple(
                dim if isinstance(dim, int) and is_fixed(dim) else None for dim in value.shape or ()
            ),
        )
        for value in required_inputs(model)
        if isinstance(value.type, ir.TensorType)
    }


def is_decoder(model: ir.Model) -> bool:
    """Whether it predicts the next token."""
    inputs, outputs = ports_of(model), [value.name or "" for value in model.graph.outputs]
    if "logits" not in outputs or not any(name.endswith("input_ids") for name in inputs):
        return False
    if STATES in inputs or any(map(present_of, inputs)):
        return True
    classes = hub.configuration(model, "config.json").get("architectures") or ()
    return any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in classes)


def text_batches(files: Sequence[Path], model: ir.Model, options: Options) -> list[Batch]:
    texts = [text for file in files for text in _named(file, read_texts, options.text_columns)]
    if len({len(text) for text in texts}) > 1:
        raise InputError(f"{files[0].parent}: it mixes texts and pairs; give files of one kind")
    ports, is_prompt = ports_of(model), is_decoder(model)
    usual = _PROMPTS_AT_ONCE if hub.beside(model, "generation_config.json") else _TEXTS_AT_ONCE
    usual = min(usual, math.ceil(len(texts) / _FEWEST_BATCHES))
    if is_prompt and "attention_mask" not in ports:
        usual = 1
    batches = _batched(texts, ports, options.batch_size or usual)
    if [port.dtype for port in ports.values()] == [object]:
        [(name, port)] = ports.items()
        shape = (-1, *[1] * (len(port.shape) - 1))
        arrays = (np.array(list(map(" ".join, batch)), object).reshape(shape) for batch in batches)
        return [partial(dict, {name: array}) for array in arrays]
    if "input_ids" not in ports:
        raise _cannot_feed("a text", model)
    folder = _processor_file(model, "tokenizer", hub.TOKENIZER).parent
    return [partial(_tokenized, batch, folder, model, is_prompt) for batch in batches]


def audio_batches(files: Sequence[Path], model: ir.Model, options: Options) -> list[Batch]:
    ports = ports_of(model)
    if not ports.keys() & {"input_features", "input_values"}:
        raise _cannot_feed("a recording", model)
    folder = _processor_file(model, "feature extractor", hub.PREPROCESSOR).parent
    batches = _batched(files, ports, options.batch_size or 1)
    return [partial(_heard, batch, folder, model) for batch in batches]


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most that many, from all over."""
    count = min(len(items), most)
    return [items[at * len(items) // count] for at in range(count)]


def _batched(items: Sequence[T], ports: Mapping[str, Port], size: int) -> list[list[T]]:
    """A model with a fixed batch gets its last one filled up."""
    fixed = next((port.shape[0] for port in ports.values() if len(port.shape) > 1), None)
    size = fixed or size
    chosen = spread(items, _MOST_BATCHES * size)
    chosen += [chosen[at % len(chosen)] for at in range(-len(chosen) % (fixed or 1))]
    return [chosen[start : start + size] for start in range(0, len(chosen), size)]


def _tokenized(texts: Sequence[Text], folder: Path, model: ir.Model, is_prompt: bool) -> Feeds:
    tokenizer, ports = hub.processor("AutoTokenizer", folder), ports_of(model)
    fixed = (ports["input_ids"].shape or [None])[-1]
    with hub.processing(folder):
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        found = tokenizer(
            *map(list, zip(*texts, strict=True)),
            padding="max_length" if fixed else "longest",
            padding_side="left" if is_prompt else None,
            truncation=True,
            max_length=fixed or _most_tokens(tokenizer, model, is_prompt),
            return_attention_mask=True,
            return_token_type_ids=True,
            return_tensors="np",
        )
    usual = step_feeds(ports, found["input_ids"], found["attention_mask"], 0, {})
    return for_inputs({**usual, **found}, model, "a text")


def _most_tokens(tokenizer: Any, model: ir.Model, is_prompt: bool) -> int:
    """A prompt leaves half of the positions for what is generated."""
    config = hub.configuration(model, "config.json")
    trained = hub.configuration(model, "sentence_bert_config.json").get("max_seq_length")
    stated = [config.get(key) for key in ("max_position_embeddings", "n_positions")]
    most = min(n for n in (tokenizer.model_max_length, trained, *stated) if n)
    return int(min(most // 2 if is_prompt else most, _MOST_TOKENS))


def _heard(files: Sequence[Path], folder: Path, model: ir.Model) -> Feeds:
    extractor = hub.processor("AutoFeatureExtractor", folder)
    length = (port.shape[-1] for name, port in ports_of(model).items() if name == "input_values")
    fixed = {"padding": "max_length", "truncation": True, "max_length": next(length, None)}
    # Those that work on chunks pad to their length by themselves.
    uneven = {} if hasattr(extractor, "chunk_length") else {"padding": True}
    with hub.processing(folder):
        rate = extractor.sampling_rate
        found = extractor(
            [_named(file, _waveform, rate) for file in files],
            sampling_rate=rate,
            return_tensors="np",
            **({"return_attention_mask": True} if "attention_mask" in ports_of(model) else {}),
            **(fixed if fixed["max_length"] else uneven),
        )
    return for_inputs(found, model, "a recording")


def _waveform(path: Path, rate: int) -> Array:
    """The start of a recording, in one channel."""
    soundfile, soxr = (hub.library(name, "reading audio") for name in ("soundfile", "soxr"))
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            own = file.samplerate
            levels = file.read(_MOST_SECONDS * own, "float32", always_2d=True).mean(1)
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise InputError(f"the recording is damaged ({cause}); replace or remove it") from error
    if not (levels.size and np.isfinite(levels).all()):
        raise InputError("the recording is empty or holds NaN; replace or remove it")
    return np.asarray(levels if own == rate else soxr.resample(levels, own, rate))


def for_inputs(found: Mapping[str, Any], model: ir.Model, subject: str) -> Feeds:
    """Of what a processor gives, the part that the model takes."""
    feeds = {name: found.get(_SYNONYMS.get(name, name)) for name in ports_of(model)}
    if any(content is None for content in feeds.values()):
        raise _cannot_feed(subject, model, [name for name in feeds if feeds[name] is not None])
    ports = ports_of(model)
    return {name: np.asarray(content, ports[name].dtype) for name, content in feeds.items()}


def _cannot_feed(subject: str, model: ir.Model, fed: Sequence[str] = ()) -> InputError:
    missing = [value for value in required_inputs(model) if value.name not in fed]
    shown = ", ".join(f"{value.name} {describe(value)}" for value in missing[:4])
    return InputError(f"{subject} cannot feed the inputs {shown}; save the samples as .npz")


def _processor_file(model: ir.Model, kind: str, names: Sequence[str]) -> Path:
    if (path := hub.beside(model, *names)) is None:
        raise InputError(
            f"there is no {kind} ({names[0]}) in the model's folder; save it there with "
            "save_pretrained, or give the samples as .npz"
        )
    return path


def _named(path: Path, read: Callable[[Path, Any], T], setting: Any) -> T:
    try:
        return read(path, setting)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check its access") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
