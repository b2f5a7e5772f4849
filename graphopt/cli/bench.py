"""`graphopt bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphopt.base.units import counted, format_size
from graphopt.cli import flags
from graphopt.cli.output import console, print_json
from graphopt.report.text import printable

if TYPE_CHECKING:
    from graphopt.run.latency import Benchmark


@flags.taking(
    *("inputs", "dim", "shape", "provider", "threads"),
    provider="Where the models run: cpu (default), cuda, webgpu or auto.",
)
def bench(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help="The first is the baseline.")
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
    from graphopt.run import latency

    result = latency.bench(*models, seconds=seconds, cuda_graph=cuda_graph, **options)
    if json:
        print_json(asdict(result))
    else:
        _show(result, made_up="inputs" not in options)


def _show(result: "Benchmark", *, made_up: bool) -> None:
    from rich.table import Column, Table

    headings = ["Median ms", "Quartiles", "Load ms", "Size"]
    figures = [Column(heading, justify="right", no_wrap=True) for heading in headings]
    table = Table(Column("Model", overflow="fold"), *figures, box=None, pad_edge=False)
    if len(result.models) > 1:
        table.add_column("Speed-up (95% interval)")
    for row in result.models:
        speedup = [str(row.speedup)] if row.speedup else []
        quartiles = " to ".join(map(_milliseconds, row.quartiles))
        cells = _milliseconds(row.median), quartiles, _milliseconds(row.load_time)
        table.add_row(printable(row.model), *cells, format_size(row.size), *speedup)
    screen = console()
    screen.print(table)
    threads = counted(result.threads, "thread")
    screen.print(f"\n{result.rounds} interleaved rounds on {result.provider}, {threads}.")
    for sizes in dict.fromkeys(_sizes(row.shapes) for row in result.models):
        screen.print(printable(f"{'Made-up inputs' if made_up else 'Inputs'}: {sizes}"))
    if made_up:
        screen.print("Choose sizes with --dim or --shape, or give --inputs.")


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f}" if seconds >= 0.1 else f"{seconds * 1000:#.3g}"


def _sizes(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "none"
