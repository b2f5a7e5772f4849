"""`graphopt demo`."""

from pathlib import Path
from typing import Annotated

from graphopt.cli import flags
from graphopt.cli.optimize import conclude
from graphopt.cli.output import progress


def demo(
    folder: Annotated[
        Path | None, flags.flag("Keep the models and reports here.", "DIR", "--output", "-o")
    ] = None,
    provider: flags.Provider = "auto",
) -> None:
    """Optimize a small built-in network, offline."""
    import graphopt
    from graphopt.demo.network import build_network

    with progress(quiet=False):
        result = graphopt.optimize(build_network(), provider=provider)
    conclude(result.report, "demo.onnx", [], quiet=False, json=False)
