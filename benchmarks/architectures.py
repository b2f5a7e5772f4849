"""Whether exports of many architectures pass `--strict` under each target and precision.

python -m benchmarks.architectures DIR [--models A,B] [--runs A,B] [--keep DIR]

DIR holds folders of exports, as benchmarks/corpus/architectures.py writes them. Each model that has
an input set beside it is run. The exit code is 1 if any run fails.
"""

import argparse
import sys
from pathlib import Path

from .models import count_nodes
from .process import CommandFailed, measure
from .tables import print_setting, print_table, progress
from .tools import graphopt_command, output_folder

RUNS = {
    "portable": [],
    "ort-cpu": ["--target", "ort-cpu"],
    "ort-cuda": ["--target", "ort-cuda"],
    "float16": ["--float16"],
    "int8": ["--int8", "auto"],
}


def nodes_after(model: Path, run: str, folder: Path) -> int | None:
    output = folder / f"{model.parent.name}.{model.stem}.{run}.onnx"
    flags = ["--strict", "--inputs", model.with_suffix(".npz"), *RUNS[run]]
    try:
        cost = measure(graphopt_command(model, output, *flags))
    except CommandFailed as failure:
        progress(f"{output.stem}: FAILED, {failure}")
        return None
    progress(f"{output.stem}: {cost.seconds:.0f} s")
    return count_nodes(output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("exports", metavar="DIR", type=Path)
    parser.add_argument("--models", metavar="A,B", help="folders of DIR (default: all)")
    parser.add_argument("--runs", metavar="A,B", default=",".join(RUNS), help=", ".join(RUNS))
    parser.add_argument("--keep", metavar="DIR", type=Path, help="keep the optimized models here")
    args = parser.parse_args()
    runs = args.runs.split(",")
    if unknown := sorted(set(runs) - set(RUNS)):
        parser.error(f"unknown run: {', '.join(unknown)}")
    models = [
        path
        for path in sorted(args.exports.glob("*/*.onnx"))
        if path.with_suffix(".npz").exists()
        and (not args.models or path.parent.name in args.models.split(","))
    ]
    if not models:
        parser.error(f"no exports in {args.exports}; run benchmarks/corpus/architectures.py first")
    with output_folder(args.keep) as folder:
        results = {model: [nodes_after(model, run, folder) for run in runs] for model in models}
    rows = (
        [f"{model.parent.name}/{model.stem}", count_nodes(model), *(n or "failed" for n in counts)]
        for model, counts in results.items()
    )
    print_setting(["graphopt"])
    print_table("Nodes of each result that passed", ["Model", "Original", *runs], rows)
    return int(any(None in counts for counts in results.values()))


if __name__ == "__main__":
    sys.exit(main())
