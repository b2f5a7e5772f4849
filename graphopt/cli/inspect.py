"""`graphopt inspect`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from graphopt.cli import flags
from graphopt.cli.output import console, print_json, progress

if TYPE_CHECKING:
    import onnx_ir as ir


@flags.taking("dim", "shape")
def inspect(
    model: flags.Model,
    *,
    find: Annotated[
        str | None, flags.flag("List only the values whose names match.", "GLOB")
    ] = None,
    brief: Annotated[
        bool, flags.switch("--brief", "Do not look for what could be improved.")
    ] = False,
    json: flags.Json = False,
    **sizes: Any,
) -> None:
    """Show a model's interface, operators, weights and cost, and what could be improved."""
    from graphopt.commands.inspect.display import show_inspection
    from graphopt.commands.inspect.facts import inspect_model
    from graphopt.files.load import load
    from graphopt.interface.ports import fix_sizes

    loaded = load(model)
    fix_sizes(loaded, sizes.get("dim", {}), sizes.get("shape", {}))
    if find is not None:
        _list_values(loaded, find, json)
        return
    with progress(quiet=True):
        found = inspect_model(loaded, with_advice=not brief)
    if json:
        print_json(asdict(found))
    else:
        show_inspection(console(), found, model.name)


def _list_values(model: "ir.Model", glob: str, json: bool) -> None:
    from graphopt.base.spelling import nearest
    from graphopt.files.ports import describe
    from graphopt.interface.cutting import typed_values
    from graphopt.report.text import printable

    found = [
        {
            "name": value.name,
            "type": describe(value),
            "operator": node.op_type if (node := value.producer()) else "input",
        }
        for value in typed_values(model, glob) or typed_values(model, f"*{glob}*")
    ]
    if json:
        print_json({"values": found})
    elif not found:
        close = nearest(glob, [value.name or "" for value in typed_values(model, "*")])
        print(printable(f"No value matches {glob}." + f" Did you mean {close}?" * bool(close)))
    for row in () if json else found:
        print(printable("  ".join(map(str, row.values()))))
