"""Size, speed and accuracy of `--int8 auto` beside ONNX Runtime's quantizer.

    python -m benchmarks.int8 DIR [--models A,B] [--tools graphopt,ort-dynamic,ort-static]

Accuracy is measured by plain ONNX Runtime runs on the evaluation sets, which no tool sees.
Speed-ups are over the original: the median ratio of CPU times, interleaved, on one thread.
"""

import argparse
import os
import shlex
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .models import CorpusModel, Feeds, add_corpus_arguments, model_bytes, read_feeds
from .process import CommandFailed, measure
from .tables import print_setting, print_table, progress
from .tools import graphopt_command, output_folder

TOOLS = ["graphopt", "ort-dynamic", "ort-static"]
HEADER = ["Model", "Tool", "Budget, dB", "SQNR, dB", "Agreement", "Speed-up", "MB", "CPU s", "GB"]

Outputs = Sequence[np.ndarray]


def top_1(expected: Outputs, actual: Outputs) -> str:
    same = sum(e.argmax() == a.argmax() for e, a in zip(expected, actual, strict=True))
    return f"{same}/{len(expected)} top-1"


def pooled_cosine(expected: Outputs, actual: Outputs) -> str:
    exact, lossy = (np.array([out.mean(1)[0] for out in side]) for side in (expected, actual))
    norms = np.linalg.norm(exact, axis=1) * np.linalg.norm(lossy, axis=1)
    return f"{np.mean((exact * lossy).sum(1) / norms):.3f} cosine"


def identical_lines(expected: Outputs, actual: Outputs) -> str:
    same = sum(_decoded(e) == _decoded(a) for e, a in zip(expected, actual, strict=True))
    return f"{same}/{len(expected)} lines"


def mask_overlap(expected: Outputs, actual: Outputs) -> str:
    exact, lossy = (np.array(side) > 0.3 for side in (expected, actual))
    return f"{(exact & lossy).sum() / (exact | lossy).sum():.3f} IoU"


def _decoded(probabilities: np.ndarray) -> list[int]:
    """Greedy CTC decoding: repeats and blanks go."""
    best = probabilities[0].argmax(-1)
    return best[(np.diff(best, prepend=0) != 0) & (best != 0)].tolist()


@dataclass(frozen=True)
class Task:
    budget: float
    agreement: Callable[[Outputs, Outputs], str] | None


TASKS = {
    "resnet50": Task(29, top_1),
    "minilm": Task(22, pooled_cosine),
    "vit_base": Task(28, top_1),
    "ppocr_rec": Task(18, identical_lines),
    "ppocr_det": Task(21, mask_overlap),
    "ddpm_unet": Task(40, None),
    "resnet18": Task(20, top_1),
    "distilbert": Task(20, top_1),
}


class TimedModel:
    def __init__(self, path: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        self._session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.outputs: list[np.ndarray] = []
        self.seconds: list[float] = []

    def run(self, feeds: Feeds) -> None:
        start = time.process_time()
        self.outputs.append(self._session.run(None, feeds)[0])
        self.seconds.append(time.process_time() - start)


def sqnr(expected: Outputs, actual: Outputs) -> float:
    exact, lossy = (np.concatenate(side, axis=None, dtype=float) for side in (expected, actual))
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.square(exact).sum() / np.square(exact - lossy).sum())


def command(tool: str, model: CorpusModel, output: Path, flags: Sequence[str]) -> list[object]:
    calibration = model.path.with_suffix(".calibration")
    if tool == "graphopt":
        asked = ["--target", "ort-cpu", "--int8", "auto", "--calibration", calibration]
        asked += ["--min-sqnr", TASKS[model.name].budget]
        return graphopt_command(model.path, output, *asked, *flags)
    script, recipe = Path(__file__).with_name("ort_quantizer.py"), tool.removeprefix("ort-")
    return [sys.executable, "-P", script, recipe, model.path, calibration, output]


def child_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def rows_for(
    model: CorpusModel, tools: Sequence[str], folder: Path, flags: Sequence[str]
) -> list[list[object]]:
    task, rows, quantized = TASKS[model.name], [], []
    for tool in tools:
        progress(f"{model.name}: {tool}")
        output, start = folder / f"{model.name}.{tool}.onnx", child_seconds()
        try:
            peak = measure(command(tool, model, output, flags)).peak_bytes
        except CommandFailed as failure:
            rows.append([model.name, tool, "", "", f"failed: {str(failure)[:80]}", "", "", "", ""])
            continue
        costs = [model_bytes(output) / 1e6, child_seconds() - start, peak / 1e9]
        quantized.append((tool, TimedModel(output), [f"{cost:.1f}" for cost in costs]))
    original = TimedModel(model.path)
    for path in sorted(model.path.with_suffix(".evaluation").glob("*.npz")):
        feeds = read_feeds(path)
        for timed in (original, *(timed for _, timed, _ in quantized)):
            timed.run(feeds)
    for tool, timed, costs in quantized:
        budget = task.budget if tool == "graphopt" else ""
        agreement = task.agreement(original.outputs, timed.outputs) if task.agreement else ""
        speed_up = statistics.median(np.divide(original.seconds, timed.seconds))
        figures = [f"{sqnr(original.outputs, timed.outputs):.1f}", agreement, f"{speed_up:.2f}x"]
        rows.append([model.name, tool, budget, *figures, *costs])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_corpus_arguments(parser)
    parser.add_argument("--tools", default=",".join(TOOLS), help="default: %(default)s")
    parser.add_argument("--flags", default="", help="further flags for graphopt")
    args = parser.parse_args()
    names, tools = args.models.split(",") if args.models else list(TASKS), args.tools.split(",")
    if unknown := [name for name in (*names, *tools) if name not in (*TASKS, *TOOLS)]:
        parser.error(f"unknown: {', '.join(unknown)}; there are {', '.join([*TASKS, *TOOLS])}")
    if missing := [name for name in names if not (args.corpus / f"{name}.evaluation").is_dir()]:
        parser.error(
            f"no samples for {', '.join(missing)}; run python -m benchmarks.corpus.samples"
        )
    print_setting(["graphopt"])
    with output_folder(args.keep) as folder:
        models = [CorpusModel(args.corpus / f"{name}.onnx") for name in names]
        flags = shlex.split(args.flags)
        rows = [row for model in models for row in rows_for(model, tools, folder, flags)]
    print_table("Int8 on the evaluation sets", HEADER, rows)


if __name__ == "__main__":
    main()
