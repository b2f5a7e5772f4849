"""Size, accuracy and speed of a language model in 4 bits and of Whisper's decoder in 8.

python -m benchmarks.precision DIR [--keep DIR]

Accuracy comes from plain ONNX Runtime runs, on text that calibration did not see.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime as ort

import graphopt

from .models import Feeds, model_bytes, read_feeds
from .process import measure
from .tables import print_table
from .tools import graphopt_command, output_folder

_DECODED_TOKENS = 32


def session(path: Path) -> ort.InferenceSession:
    return ort.InferenceSession(str(path), providers=["CPUExecutionProvider"])


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(original: Path, result: Path, samples: Path) -> str:
    sessions, found = (session(original), session(result)), []
    for feeds in map(read_feeds, sorted(samples.glob("*.npz"))):
        p, q = (log_softmax(each.run(["logits"], feeds)[0]) for each in sessions)
        found.append((np.exp(p) * (p - q)).sum(-1).mean())
    return f"{np.mean(found):.3f} nats on {len(found)} texts"


def outputs_of(model: ort.InferenceSession, feeds: Feeds) -> Feeds:
    return dict(
        zip((each.name for each in model.get_outputs()), model.run(None, feeds), strict=True)
    )


def next_step(feeds: Feeds, outputs: Feeds) -> Feeds:
    following = feeds | {"input_ids": outputs["logits"][:, -1:].argmax(-1)}
    for name, array in outputs.items():
        if name.startswith("present") and array.size:
            following[name.replace("present", "past_key_values")] = array
    if "attention_mask" in feeds:
        following["attention_mask"] = np.pad(feeds["attention_mask"], ((0, 0), (0, 1)), "edge")
        following["position_ids"] = feeds["position_ids"][:, -1:] + 1
    if "use_cache_branch" in feeds:
        following["use_cache_branch"] = np.array([True])
    return following


def decoded(path: Path, feeds: Feeds) -> np.ndarray:
    model, tokens = session(path), []
    for _ in range(_DECODED_TOKENS):
        feeds = next_step(feeds, outputs_of(model, feeds))
        tokens.append(feeds["input_ids"])
    return np.concatenate(tokens, axis=1)


def row(source: Path, result: Path, first: Feeds, flags: list) -> list[str]:
    cost = measure(graphopt_command(source, result, "--target", "ort-cpu", "--no-bench", *flags))
    step = next_step(first, outputs_of(session(source), first))
    timed = (graphopt.bench(source, result, inputs=step, threads=n) for n in (1, 2))
    return [
        source.stem,
        f"{model_bytes(source) / 1e6:.0f} to {model_bytes(result) / 1e6:.0f}",
        *(f"{each.models[1].speedup.ratio:.2f}x" for each in timed),
        f"{cost.seconds:.0f}",
        f"{cost.peak_bytes / 1e9:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", metavar="DIR", type=Path)
    parser.add_argument("--keep", metavar="DIR", type=Path)
    args = parser.parse_args()
    with output_folder(args.keep) as folder:
        source, result = args.corpus / "smollm2_cache.onnx", folder / "smollm2.int4.onnx"
        unseen, seen = source.with_suffix(".evaluation"), source.with_suffix(".calibration")
        flags = ["--int4", "--calibration", seen, "--max-kl", "logits=0.07"]
        language = row(source, result, read_feeds(min(unseen.iterdir())), flags)
        language.append(divergence(source, result, unseen))

        source, result = args.corpus / "whisper_merged.onnx", folder / "whisper.int8.onnx"
        first = read_feeds(inputs := source.with_suffix(".npz"))
        speech = row(source, result, first, ["--int8", "auto", "--inputs", inputs])
        same = decoded(source, first) == decoded(result, first)
        speech.append(f"{same.sum()} of {same.size} tokens the same")
    headings = ["Model", "MB", "Decoding, one thread", "Two", "Run, s", "Peak GB", "Accuracy"]
    print_table("Beside the original", headings, [language, speech])


if __name__ == "__main__":
    main()
