"""`graphopt bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphopt.base.options import BENCH_OPTIONS
from graphopt.base.units import counted, format_size
from graphopt.cli import flags
from graphopt.cli.output import console, print_json

if TYPE_CHECKING:
    from graphopt.run.latency import Benchmark

_SHOWN_INPUTS = 8


@flags.taking(
    *BENCH_OPTIONS,
    runtimes="Time them in this runtime, which `graphopt passes` lists.",
    provider="Where the models run: cpu (default), cuda, webgpu or auto.",
)
def bench(
    models: Annotated[
        list[Path],
        typer.Argument(metavar="MODEL...", help="Files or folders. The first is the baseline."),
    ],
    *,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to measure.")] = 3.0,
    cuda_graph: Annotated[
        bool, flags.switch("--cuda-graph", "Capture each model, and time its replay.")
    ] = False,
    json: flags.Json = False,
    **options: Any,
) -> None:
    """Compare the latency, load time and size of models."""
    from graphopt import api

    result = api.bench(*models, seconds=seconds, cuda_graph=cuda_graph, **options)
    if json:
        print_json(asdict(result))
    else:
        _show(result, made_up="inputs" not in options)


def _show(result: "Benchmark", *, made_up: bool) -> None:
    from graphopt.report.terminal import show_line, show_table

    headings = ["Model", "Median ms", "Quartiles", "Load ms", "Size"]
    headings += ["Speed-up (95% interval)"] * (len(result.models) > 1)
    rows = []
    for row in result.models:
        quartiles = " to ".join(map(_milliseconds, row.quartiles))
        times = _milliseconds(row.median), quartiles, _milliseconds(row.load_time)
        rows.append([row.model, *times, format_size(row.size), row.speedup or ""][: len(headings)])
    if runtimes := [row.runtime for row in result.models if row.runtime]:
        headings = ["Runtime", *headings]
        rows = [[runtime, *row] for runtime, row in zip(runtimes, rows, strict=True)]
    show_table(screen := console(), headings, rows)
    threads = counted(result.threads, "thread")
    show_line(screen, f"{result.rounds} interleaved rounds on {result.provider}, {threads}.")
    for sizes in dict.fromkeys(_sizes(row.shapes) for row in result.models):
        show_line(screen, (f"{'Made-up inputs' if made_up else 'Inputs'}: {sizes}"))
    if made_up:
        show_line(screen, "Choose sizes with --dim or --shape, or give --inputs.")


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f}" if seconds >= 0.1 else f"{seconds * 1000:#.3g}"


def _sizes(shapes: dict[str, list[int]]) -> str:
    shown = [f"{name} {shape}" for name, shape in shapes.items()]
    return ", ".join(shown[:_SHOWN_INPUTS]) + ", ..." * (len(shown) > _SHOWN_INPUTS) or "none"
