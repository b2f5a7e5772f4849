"""Nodes, size, error, time and peak memory of graphopt beside its peers.

python -m benchmarks.compare DIR [--models A,B] [--tools A,B] [--skip errors,again]
    [--baseline PROGRAM] [--repeats N]
"""

import argparse
import filecmp
import itertools
import json
import math
import shlex
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from pathlib import Path

from .accuracy import Reference
from .models import (
    CorpusModel,
    add_corpus_arguments,
    count_nodes,
    model_bytes,
    model_files,
    selected_models,
)
from .peers import PEERS
from .process import CommandFailed, Cost, measure
from .tables import mean_rows, print_setting, print_table, progress
from .tools import TOOLS, graphopt_command, output_folder, peer_command

OPTIONAL_STEPS = ["errors", "again"]
BASELINE = "baseline"


@dataclass
class Outcome:
    """What one tool made of one model. The original has an outcome too, at no cost."""

    nodes: int
    size: int
    cost: Cost | None = None
    errors: dict[str, float] = field(default_factory=dict)
    verdicts: list[str] = field(default_factory=list)
    second_run: str = ""


# By model, then by tool. A tool that failed on a model has no entry.
Results = dict[str, dict[str, Outcome]]


def run_model(model: CorpusModel, args: argparse.Namespace) -> dict[str, Outcome]:
    """The tools take turns, so that drift in the machine meets all alike. Costs are medians."""
    outcomes = {"original": Outcome(count_nodes(model.path), model_bytes(model.path))}
    paths, costs = {"original": model.path}, defaultdict(list)
    with output_folder(args.keep) as folder:
        for _, tool in itertools.product(range(args.repeats), args.tools):
            output = folder / f"{model.name}.{tool}.onnx"
            for earlier in model_files(output):
                earlier.unlink(missing_ok=True)
            try:
                outcome = run_tool(tool, model, output, args)
            except CommandFailed as failure:
                progress(f"{model.name}: {tool} failed, {failure}")
            else:
                progress(
                    f"{model.name}: {tool}, {outcome.nodes} nodes, {outcome.cost.seconds:.1f} s"
                )
                costs[tool].append(astuple(outcome.cost))
                outcome.cost = Cost(*map(statistics.median_low, zip(*costs[tool], strict=True)))
                outcomes[tool], paths[tool] = outcome, output
        if "errors" not in args.skip:
            reference = Reference(model)
            for tool, path in paths.items():
                outcomes[tool].errors = reference.errors(path)
    return outcomes


def run_tool(tool: str, model: CorpusModel, output: Path, args: argparse.Namespace) -> Outcome:
    if tool in PEERS:
        cost = measure(peer_command(tool, model.path, output))
        return Outcome(count_nodes(output), model_bytes(output), cost)
    flags = ["--inputs", model.inputs, *shlex.split(args.flags)]
    report, program = output.with_suffix(".json"), args.baseline if tool == BASELINE else None
    cost = measure(
        graphopt_command(model.path, output, *flags, "--report", report, program=program)
    )
    if program:
        return Outcome(count_nodes(output), model_bytes(output), cost)
    return Outcome(
        count_nodes(output),
        model_bytes(output),
        cost,
        verdicts=[entry["verdict"] for entry in json.loads(report.read_bytes())["rewrites"]],
        second_run="" if "again" in args.skip else optimize_again(output, flags),
    )


def optimize_again(first: Path, flags: list[object]) -> str:
    """Say what optimizing graphopt's own output does to it."""
    with output_folder(None) as folder:
        second = folder / first.name  # The same name, since a model holds that of its data file.
        try:
            measure(graphopt_command(first, second, *flags))
        except CommandFailed as failure:
            return f"failed, {failure}"
        files = zip(model_files(first), model_files(second), strict=False)
        if all(filecmp.cmp(a, b, shallow=False) for a, b in files):
            return "same bytes"
        return f"changed, {count_nodes(second) - count_nodes(first):+} nodes"


def print_figures(
    title: str,
    results: Results,
    columns: list[str],
    figure: Callable[[Outcome], float],
    baselines: dict[str, list[str]],
) -> None:
    """One figure for each tool, then graphopt's over the least of each baseline's tools."""
    baselines = {
        label: tools
        for label, tools in baselines.items()
        if "graphopt" in columns and set(tools) & set(columns)
    }
    rows, ratios = [], {}
    for name, outcomes in results.items():
        figures = {tool: figure(outcomes[tool]) for tool in columns if tool in outcomes}
        ratios[name] = [_ratio(figures, tools) for tools in baselines.values()]
        cells = [_number(figures[tool]) if tool in figures else "failed" for tool in columns]
        rows.append([name, *cells, *(f"{ratio:.2f}" if ratio else "" for ratio in ratios[name])])
    if baselines:
        rows += [[label, *[""] * len(columns), *means] for label, *means in mean_rows(ratios)]
    print_table(title, ["Model", *columns, *(f"Over {label}" for label in baselines)], rows)


def _ratio(figures: dict[str, float], baseline: list[str]) -> float | None:
    others = [figures[tool] for tool in baseline if tool in figures]
    return figures["graphopt"] / min(others) if others and "graphopt" in figures else None


def _number(figure: float) -> str:
    return str(figure) if isinstance(figure, int) else f"{figure:.1f}"


def print_errors(results: Results, columns: list[str]) -> None:
    rows = [
        [
            name,
            ", ".join(outcomes["original"].errors),
            *(_errors(outcomes[tool]) if tool in outcomes else "failed" for tool in columns),
        ]
        for name, outcomes in results.items()
    ]
    title = "Relative error: at the given inputs / the worst at any"
    print_table(title, ["Model", "Input sets", *columns], rows)


def _errors(outcome: Outcome) -> str:
    if failed := [label for label, error in outcome.errors.items() if math.isinf(error)]:
        return f"wrong at: {', '.join(failed)}"
    return f"{outcome.errors['given']:.0e} / {max(outcome.errors.values()):.0e}"


def print_checks(results: Results) -> None:
    verdicts = ["verified", "rejected", "unchecked"]
    rows = [
        [name, *map(outcome.verdicts.count, verdicts), outcome.second_run]
        for name, outcomes in results.items()
        if (outcome := outcomes.get("graphopt"))
    ]
    print_table("graphopt's proposals", ["Model", *verdicts, "Optimized again"], rows)


def print_results(results: Results, args: argparse.Namespace) -> None:
    tools, everything = args.tools, ["original", *args.tools]
    best_peer = {"best peer": [tool for tool in tools if tool in PEERS]}
    others = {"onnxsim": ["onnxsim"], BASELINE: [BASELINE]}
    print_setting(tool for tool in tools if tool != BASELINE)
    print_figures("Nodes", results, everything, lambda o: o.nodes, best_peer)
    print_figures("Size, MB", results, everything, lambda o: o.size / 1e6, best_peer)
    print_figures("Wall time, s", results, tools, lambda o: o.cost.seconds, others)
    print_figures("Peak memory, MB", results, tools, lambda o: o.cost.peak_bytes // 10**6, others)
    if "errors" not in args.skip:
        print_errors(results, everything)
    if "graphopt" in tools:
        print_checks(results)


def list_of(choices: list[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [word for word in text.split(",") if word not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]} is not one of {', '.join(choices)}")
        return text.split(",")

    return parse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_corpus_arguments(parser)
    parser.add_argument("--tools", type=list_of(TOOLS), default=TOOLS, help=",".join(TOOLS))
    parser.add_argument(
        "--skip",
        type=list_of(OPTIONAL_STEPS),
        default=[],
        help="errors: the runs in ONNX Runtime; again: graphopt's run on its own output",
    )
    parser.add_argument("--flags", default="", help='for graphopt, as in --flags="--opset 23"')
    parser.add_argument("--baseline", metavar="PROGRAM", type=Path, help="another graphopt to run")
    parser.add_argument("--repeats", metavar="N", type=int, default=1, help="runs of each tool")
    args = parser.parse_args()
    args.tools = args.tools + [BASELINE] * bool(args.baseline)
    results = {model.name: run_model(model, args) for model in selected_models(parser, args)}
    print_results(results, args)
    if "graphopt" in args.tools and any("graphopt" not in row for row in results.values()):
        sys.exit("graphopt failed on at least one model")


if __name__ == "__main__":
    main()
