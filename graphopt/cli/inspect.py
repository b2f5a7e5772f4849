"""`graphopt inspect`."""

from dataclasses import asdict
from typing import Annotated

from graphopt.cli import flags
from graphopt.cli.output import console, print_json, progress


def inspect(
    model: flags.Model,
    dim: flags.Dims = None,
    shape: flags.Shapes = None,
    brief: Annotated[
        bool, flags.switch("--brief", "Do not look for what could be improved.")
    ] = False,
    json: flags.Json = False,
) -> None:
    """Show a model's interface, operators, weights and cost, and what could be improved."""
    from graphopt.commands.inspect.display import show_inspection
    from graphopt.commands.inspect.facts import inspect_model
    from graphopt.files.load import load
    from graphopt.graph.interface import fix_sizes, parse_dims, parse_shapes

    loaded = load(model)
    fix_sizes(loaded, parse_dims(dim or ()), parse_shapes(shape or ()))
    with progress(quiet=True):
        found = inspect_model(loaded, with_advice=not brief)
    if json:
        print_json(asdict(found))
    else:
        show_inspection(console(), found, model.name)
