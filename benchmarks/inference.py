"""How much faster the corpus runs after `graphopt optimize --target ort-cpu`.

python -m benchmarks.inference DIR [--models A,B] [--threads 1,2] [--batches 1,8]
"""

import argparse
import shlex
import sys
from pathlib import Path

import graphopt

from .models import CorpusModel, add_corpus_arguments, read_feeds, selected_models
from .process import CommandFailed, measure
from .tables import mean_rows, print_setting, print_table, progress
from .tools import graphopt_command, integers, output_folder
from .variants import batched, free_axes


def optimized(model: CorpusModel, folder: Path, args: argparse.Namespace) -> Path:
    output = folder / f"{model.name}.ort-cpu.onnx"
    if not (args.reuse and output.exists()):
        flags = ["--target", "ort-cpu", "--inputs", model.inputs, *shlex.split(args.flags)]
        cost = measure(graphopt_command(model.path, output, *flags))
        progress(f"{model.name}: optimized in {cost.seconds:.1f} s")
    return output


def race(model: CorpusModel, faster: Path, args: argparse.Namespace) -> list[list]:
    """The original's and the result's latency, for each batch size and thread count."""
    feeds, axes = read_feeds(model.inputs), free_axes(model)
    return [
        graphopt.bench(
            model.path,
            faster,
            inputs=batched(feeds, axes, batch),
            threads=threads,
            seconds=args.seconds,
        ).models
        for batch in args.batches
        for threads in args.threads
    ]


def print_results(results: dict[str, list[list]], args: argparse.Namespace) -> None:
    rows, ratios = [], {}
    for name, pairs in results.items():
        speedups = [after.speedup for _, after in pairs]
        ratios[name] = [speedup.ratio for speedup in speedups]
        cells = [f"({s.ratio:.2f})" if s.within_noise else f"{s.ratio:.2f}" for s in speedups]
        rows.append([name, f"{pairs[0][0].median * 1000:.3g}", *cells])
    rows += [[label, "", *means] for label, *means in mean_rows(ratios)]
    settings = [f"Batch {b}, threads {t}" for b in args.batches for t in args.threads]
    print_setting(["graphopt"])
    title = "Speed-up over the original; in brackets if within noise"
    print_table(title, ["Model", "Original, ms", *settings], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_corpus_arguments(parser)
    parser.add_argument("--reuse", action="store_true", help="take what an earlier --keep left")
    parser.add_argument("--threads", metavar="N,M", type=integers, default=[1, 2])
    parser.add_argument("--batches", metavar="N,M", type=integers, default=[1, 8])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each figure")
    parser.add_argument("--flags", default="", help='for graphopt, as in --flags="--tune"')
    args = parser.parse_args()
    models, results = selected_models(parser, args), {}
    for model in models:
        try:
            with output_folder(args.keep) as folder:
                results[model.name] = race(model, optimized(model, folder, args), args)
        except (CommandFailed, graphopt.GraphoptError) as failure:
            progress(f"{model.name}: failed, {failure}")
        else:
            progress(f"{model.name}: {results[model.name][0][1].speedup}")
    print_results(results, args)
    if len(results) < len(models):
        sys.exit("graphopt failed on at least one model")


if __name__ == "__main__":
    main()
