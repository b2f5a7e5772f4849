"""The commands, and the flags that come before any of them."""

from collections.abc import Callable
from typing import Annotated

import typer

from graphopt.cli.bench import bench
from graphopt.cli.build import build
from graphopt.cli.demo import demo
from graphopt.cli.inspect import inspect
from graphopt.cli.optimize import optimize
from graphopt.cli.passes import passes
from graphopt.cli.verify import verify

_COMMANDS: list[Callable[..., None]] = [optimize, verify, inspect, bench, passes, build, demo]

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 done; 1 models differ, or a gate, a budget or --strict failed; "
    "2 bad usage or input; 3 could not be checked.",
)
for command in _COMMANDS:
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"graphopt {version('graphopt')}")
        raise typer.Exit


@app.callback()
def graphopt(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show tracebacks, and why each rule declined.")
    ] = False,
) -> None:
    """Optimize ONNX models, checking every rewrite in ONNX Runtime."""
