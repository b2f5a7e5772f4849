"""Hugging Face folders from raw data, as Optimum then serves them.

    python benchmarks/hub.py DIR OUT [NAME ...] [--graphopt COMMAND]

DIR has the folders of `corpus/hub.py`, and in DIR/raw the data of `corpus/raw.py`. It runs in
Optimum's environment, so that nothing of graphopt takes part in the measuring. Results that are in
OUT already are used again. Accuracy is on the evaluation data, which graphopt never sees.
Speed-ups are the median ratio of CPU times, interleaved, on one thread.
"""

import argparse
import csv
import shlex
import shutil
import statistics
import subprocess
import time
import wave
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from optimum import onnxruntime as optimum
from PIL import Image

TOKENS, TEXTS, TIMED = 32, 64, 12
Row = tuple[str, Path, float | None, str]


class Case:
    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.original, self.evaluation = args.folder / name, args.folder / "raw/evaluation"
        self._args = args

    def optimized(self, label: str, data: str = "", *flags: str) -> Path:
        args = self._args
        if not (output := args.out / f"{self.original.name}-{label}").exists():
            lossy = ["--int8", "auto", "--calibration", args.folder / "raw/calibration" / data]
            command = ["optimize", self.original, "-o", output, "--target", "ort-cpu", "-q"]
            command += lossy * bool(data)
            subprocess.run([*shlex.split(args.graphopt), *command, *flags], check=True)
        return output


def one_thread() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return options


def session(folder: Path) -> ort.InferenceSession:
    return ort.InferenceSession(folder / "model.onnx", one_thread())


def speedup(old: Callable[[Any], Any], new: Callable[[Any], Any], items: Sequence[Any]) -> float:
    def seconds(run: Callable[[Any], Any], item: Any) -> float:
        start = time.process_time()
        run(item)
        return time.process_time() - start

    return statistics.median(seconds(old, item) / seconds(new, item) for item in items)


def greedy(model: Any, prompt: Any, given: Sequence[int] | None = None) -> list[int]:
    """The choice at each step. After each, the model goes on from the `given` token."""
    choices: list[int] = []

    def record(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        choices.append(int(scores.argmax()))
        if given is not None:
            scores[0, given[len(choices) - 1]] = torch.inf
        return scores

    processors = transformers.LogitsProcessorList([record])
    steps = TOKENS if given is None else len(given)
    model.generate(**prompt, max_new_tokens=steps, do_sample=False, logits_processor=processors)
    return choices


def generation(case: Case, load: Any, prompts: list[Any], data: str, least: str) -> Iterator[Row]:
    old = load(case.original, session_options=one_thread())
    texts = [greedy(old, prompt) for prompt in prompts]
    for label, flags in (("float", ()), ("int8", (data, "--min-agreement", least))):
        folder = case.optimized(label, *flags)
        new = load(folder, session_options=one_thread())
        work = list(zip(prompts, texts, strict=True))
        choices = [greedy(new, *each) for each in work]
        agreement = np.mean(np.concatenate(texts) == np.concatenate(choices))
        same = sum(map(list.__eq__, texts, choices))
        runs = (partial(lambda model, each: greedy(model, *each), model) for model in (old, new))
        finding = f"{agreement:.1%} of next tokens; {same} of {len(texts)} texts unchanged"
        yield label, folder, speedup(*runs, work[:TIMED]), finding


def from_text(load: Any, data: str, case: Case) -> Iterator[Row]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.original)
    lines = (case.evaluation / data).read_text("utf-8").splitlines()[:TEXTS]
    prompts = [tokenizer(line, return_tensors="pt") for line in lines]
    return generation(case, load, prompts, data, "0.9")


def whisper(case: Case) -> Iterator[Row]:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(case.original)
    prompts = []
    for path in sorted((case.evaluation / "speech").iterdir()):
        with wave.open(str(path)) as file:
            levels = np.frombuffer(file.readframes(-1), np.int16) / 32768
            count = len(levels) * extractor.sampling_rate // file.getframerate()
        levels = np.fft.irfft(np.fft.rfft(levels), count) * count / len(levels)
        prompts.append(extractor(levels, sampling_rate=16000, return_tensors="pt"))
    load = optimum.ORTModelForSpeechSeq2Seq.from_pretrained
    return generation(case, load, prompts, "speech", "0.95")


def reranker(case: Case) -> Iterator[Row]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.original)
    with (case.evaluation / "pairs.csv").open(encoding="utf-8", newline="") as file:
        _, *pairs = csv.reader(file)
    parts = (zip(*pairs[at : at + 8], strict=True) for at in range(0, len(pairs), 8))
    batches = [dict(tokenizer(*map(list, x), padding=True, return_tensors="np")) for x in parts]
    ours = case.optimized("int8", "pairs.csv")
    if not (peer := ours.with_name("reranker-peer")).exists():
        shutil.copytree(case.original, peer)
        quantize_dynamic(case.original / "model.onnx", peer / "model.onnx", per_channel=True)
    old = partial(session(case.original).run, None)
    scores = np.concatenate([old(batch)[0] for batch in batches])
    for label, folder in (("int8", ours), ("ONNX Runtime's int8", peer)):
        new = partial(session(folder).run, None)
        errors = np.concatenate([new(batch)[0] for batch in batches]) - scores
        sqnr = 10 * np.log10(np.sum(scores**2) / np.sum(errors**2))
        yield label, folder, speedup(old, new, batches), f"{sqnr:.1f} dB"


def detections(outputs: Sequence[np.ndarray], least: float) -> list[tuple[int, np.ndarray]]:
    """The label and the corners of each box with that score."""
    shares, boxes = torch.tensor(outputs[0][0]).softmax(-1)[:, :-1].numpy(), outputs[1][0]
    corners = np.c_[boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]
    return [(row.argmax(), box) for row, box in zip(shares, corners) if row.max() > least]  # noqa: B905


def overlap(a: np.ndarray, b: np.ndarray) -> float:
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def detr(case: Case) -> Iterator[Row]:
    """A box with a score over 0.9 is kept if the other side has it, with a score over 0.5."""
    processor = transformers.AutoImageProcessor.from_pretrained(case.original, use_fast=False)
    photos = map(Image.open, sorted((case.evaluation / "photos").iterdir()))
    feeds = [{"pixel_values": processor(x, return_tensors="np").pixel_values} for x in photos]
    folder = case.optimized("int8", "photos")
    old, new = (partial(session(each).run, None) for each in (case.original, folder))
    pairs = [(old(each), new(each)) for each in feeds]
    kept, added = (
        np.array([
            max((overlap(box, b) for k, b in detections(other, 0.5) if k == label), default=0)
            for one, other in sides
            for label, box in detections(one, 0.9)
        ])
        for sides in (pairs, [pair[::-1] for pair in pairs])
    )  # fmt: skip
    finding = f"{sum(kept > 0.5)} of {len(kept)} boxes kept, at a mean IoU of {kept.mean():.3f}"
    yield "int8", folder, speedup(old, new, feeds[:4]), f"{finding}; {sum(added <= 0.5)} new"


# Optimum gives the merged decoder of flan-t5-small, as exported too, caches of the wrong width.
UNMERGED = partial(optimum.ORTModelForSeq2SeqLM.from_pretrained, use_merged=False)
CASES = {
    "flan-t5-small": partial(from_text, UNMERGED, "instructions.txt"),
    "distilgpt2": partial(from_text, optimum.ORTModelForCausalLM.from_pretrained, "openings.txt"),
    "whisper-tiny": whisper,
    "reranker": reranker,
    "detr": detr,
}


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure Hugging Face folders.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("out", metavar="OUT", type=Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help=", ".join(CASES))
    parser.add_argument("--graphopt", default="graphopt", metavar="COMMAND")
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    print("| Folder | Result | Size | Speed-up | On unseen data |\n|---|---|--:|--:|---|")
    for name in args.names or CASES:
        for label, folder, ratio, finding in CASES[name](case := Case(name, args)):
            share = size(folder) / size(case.original)
            print(f"| {name} | {label} | {share:.2f} | {ratio:.2f}x | {finding} |", flush=True)


if __name__ == "__main__":
    main()
