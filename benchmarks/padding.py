"""What skipping the padding gains on batches of 32 real sentences, and costs on a single one.

python -m benchmarks.padding DIR [--models A,B] [--threads 1,2] [--keep DIR [--reuse]]

The peer is ONNX Runtime's transformer optimizer, and in int8 its dynamic quantizer after that.
"""

import argparse
import statistics
import sys
from pathlib import Path

import numpy as np

import graphopt

from .models import CorpusModel, Feeds, add_corpus_arguments, read_feeds, selected_models
from .process import measure
from .tables import print_setting, print_table, progress
from .tools import graphopt_command, integers, output_folder

# What each encoder needs beyond the target.
FLAGS = {"distilbert": [], "reranker": [], "minilm": ["--skip-padding"]}
PEER = """
import sys, onnx
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
source, single, int8 = sys.argv[1:]
fused = optimize_model(source, "bert", opt_level=0)
fused.model.graph.ClearField("value_info")  # The quantizer transposes weights, and not these.
fused.save_model_to_file(single)
types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
quantize_dynamic(single, int8, per_channel=True, extra_options=types)
"""
COLUMNS = ["float32", "int8", "peer", "peer-int8"]


def built(model: CorpusModel, folder: Path, reuse: bool) -> dict[str, Path]:
    calibration = ["--int8", "auto", "--calibration", model.path.with_suffix(".calibration")]
    runs = {
        "unskipped": ["--skip", "skip-padding"],
        "float32": FLAGS[model.name],
        "int8": [*FLAGS[model.name], *calibration],
    }
    paths = {run: folder / f"{model.name}.{run}.onnx" for run in ("unskipped", *COLUMNS)}
    for run, flags in runs.items():
        if not (reuse and paths[run].exists()):
            cost = measure(graphopt_command(model.path, paths[run], "--target", "ort-cpu", *flags))
            progress(f"{model.name}, {run}: optimized in {cost.seconds:.0f} s")
    if not (reuse and paths["peer-int8"].exists()):
        measure([sys.executable, "-c", PEER, model.path, paths["peer"], paths["peer-int8"]])
    return paths


def speedups(paths: list[Path], feeds: Feeds, threads: int, seconds: float) -> list[float]:
    _, *others = graphopt.bench(*paths, inputs=feeds, threads=threads, seconds=seconds).models
    return [each.speedup.ratio for each in others]


def row(model: CorpusModel, paths: dict[str, Path], threads: int, batches: list[Feeds]) -> list:
    racing = [model.path, *(paths[column] for column in COLUMNS)]
    ratios = zip(*(speedups(racing, feeds, threads, 0) for feeds in batches), strict=True)
    lengths = batches[0]["attention_mask"].sum(axis=1)
    middle = np.argsort(lengths)[len(lengths) // 2]
    sentence = {name: x[middle, None, : lengths[middle]] for name, x in batches[0].items()}
    [alone] = speedups([paths["unskipped"], paths["float32"]], sentence, threads, 2)
    real = statistics.fmean(feeds["attention_mask"].mean() for feeds in batches)
    means = (f"{statistics.geometric_mean(each):.2f}" for each in ratios)
    return [model.name, threads, f"{real:.0%}", *means, f"{alone:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_corpus_arguments(parser)
    parser.add_argument("--reuse", action="store_true", help="take what an earlier --keep left")
    parser.add_argument("--threads", metavar="N,M", type=integers, default=[1, 2])
    parser.add_argument("--batches", metavar="N", type=int, default=3, help="how many to time")
    parser.set_defaults(models=",".join(FLAGS))
    args, rows = parser.parse_args(), []
    for model in selected_models(parser, args):
        files = sorted(model.path.with_suffix(".batches").glob("*.npz"))[: args.batches]
        if not files:
            parser.error(f"{model.name} has no batches; run python -m benchmarks.corpus.samples")
        with output_folder(args.keep) as folder:
            paths, batches = built(model, folder, args.reuse), list(map(read_feeds, files))
            rows += [row(model, paths, threads, batches) for threads in args.threads]
    print_setting(["graphopt"])
    header = ["Model", "Threads", "Real tokens", *COLUMNS, "One sentence, over unskipped"]
    print_table("Speed-up over the original", header, rows)


if __name__ == "__main__":
    main()
