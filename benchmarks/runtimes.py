"""Loads each corpus model and its result in other runtimes, and compares their outputs and speed.

python -m benchmarks.runtimes DIR [--runtime NAME[=PYTHON]]... [--models A,B] [-- FLAG...]

The flags are those of `graphopt optimize`, with {corpus} and {name} filled in. Results that lie in
the folder of --keep already are not made again.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from graphopt import Options, UncheckedError
from graphopt.ort.timing_job import Contender, race
from graphopt.plugins.registry import load_registry
from graphopt.run.spread import paired_speedup
from graphopt.runtimes.deployments import Runtimes
from graphopt.runtimes.process import Failure, RuntimeProcess

from .models import CorpusModel, add_corpus_arguments, read_feeds, selected_models
from .tables import print_setting, print_table, progress

_EXAMPLE_PLUGIN = Path(__file__).parents[1] / "examples/graphopt-example/graphopt_example.py"
_RUNTIMES = ["onnxruntime", "openvino", "opencv", "tract", "tensorrt"]
_TIME_LIMIT, _ROUNDS, _EQUAL_SQNR = 300, 9, 70


def sqnr(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    """That of the worst output, in dB."""
    if [each.size for each in expected] != [each.size for each in actual]:
        return -np.inf
    pairs = (
        [np.float64(each).ravel() for each in pair] for pair in zip(expected, actual, strict=True)
    )
    noise = max(np.sum((a - b) ** 2) / (np.sum(a**2) or 1) for a, b in pairs)
    return -10 * np.log10(noise) if noise else np.inf


def compared(process: RuntimeProcess, model: CorpusModel, result: Path, seconds: float) -> str:
    names = [each.name for each in onnx.load(result, load_external_data=False).graph.output]
    feeds, paths, outputs = read_feeds(model.inputs), [model.path, result], {}
    with process.loading(model.path, names), process.loading(result, names):
        for path in paths:
            try:
                outputs[path] = process.run(path, names, feeds)
            except (Failure, UncheckedError) as error:
                progress(f"  {process} fails on {path}: {error}")
        if len(outputs) < 2:
            return "cured" if result in outputs else "**BROKEN**" if outputs else "neither loads"
        if not process.runtime.runs:
            return "builds"
        contenders = [Contender(partial(process.time, it, clock="process_time"), 0) for it in paths]
        before, after = race(contenders, seconds, _ROUNDS)
    closeness = sqnr(*outputs.values())
    remark = "" if closeness >= _EQUAL_SQNR else f" ({closeness:.0f} dB)"
    return f"{paired_speedup(before.run_seconds, after.run_seconds).ratio:.2f}{remark}"


def optimized(model: CorpusModel, folder: Path, flags: list[str]) -> Path | None:
    result = folder / model.path.name
    command = [sys.executable, "-m", "graphopt", "optimize", model.path, "-o", result, "-q"]
    command += ["--inputs", model.inputs]
    command += [flag.format(corpus=model.path.parent, name=model.name) for flag in flags]
    return result if result.exists() or not subprocess.run(command).returncode else None


def main() -> None:
    parser = argparse.ArgumentParser(description="Results in other runtimes.")
    add_corpus_arguments(parser)
    parser.add_argument("--runtime", metavar="NAME[=PYTHON]", action="append")
    parser.add_argument("--seconds", type=float, default=2)
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:own]), sys.argv[own + 1 :]
    installations = load_registry([_EXAMPLE_PLUGIN]).installations(args.runtime or _RUNTIMES)
    with tempfile.TemporaryDirectory() as scratch, Runtimes(installations, Options()) as started:
        folder, rows = (args.keep or Path(scratch)).absolute(), []
        folder.mkdir(parents=True, exist_ok=True)
        for model in selected_models(parser, args):
            result, row = optimized(model, folder, flags), [model.name]
            for process in started.processes:
                process.seconds = _TIME_LIMIT
                row.append(
                    compared(process, model, result, args.seconds) if result else "no result"
                )
            progress(" | ".join(row))
            rows.append(row)
        print_setting(["graphopt"])
        title = f"Speed-up in CPU time, on one thread {' '.join(flags)}".strip()
        print_table(title, ["Model", *map(str, started.processes)], rows)


if __name__ == "__main__":
    main()
