"""`graphopt inspect`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from graphopt.base.options import Options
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
    from graphopt.files.model_folder import is_folder

    models = _sized(model, Options(**sizes))
    if find is not None:
        found = {name: _values(loaded, find) for name, loaded in models.items()}
    else:
        with progress(quiet=True):
            facts = {name: inspect_model(it, with_advice=not brief) for name, it in models.items()}
        found = {name: asdict(each) for name, each in facts.items()}
    if json:
        print_json({"models": found} if is_folder(model) else found[model.name])
        return
    for name, loaded in models.items():
        if find is None:
            show_inspection(console(), facts[name], name)
        else:
            _list_values(loaded, find, found[name]["values"], f"{name}: " * is_folder(model))


def _sized(source: Path, sizes: Options) -> dict[str, "ir.Model"]:
    from graphopt.files.load import load
    from graphopt.files.model_folder import is_folder
    from graphopt.folder.members import Member, members_of, options_by_member
    from graphopt.interface.ports import fix_sizes

    if is_folder(source):
        members = options_by_member(sizes, members_of(source))
    else:
        members = {Member(source.name, source, load(source)): sizes}
    for member, own in members.items():
        fix_sizes(member.model, own.dim, own.shape)
    return {member.name: member.model for member in members}


def _values(model: "ir.Model", glob: str) -> dict[str, Any]:
    from graphopt.files.ports import describe
    from graphopt.interface.cutting import typed_values

    found = [
        {
            "name": value.name,
            "type": describe(value),
            "operator": node.op_type if (node := value.producer()) else "input",
        }
        for value in typed_values(model, glob) or typed_values(model, f"*{glob}*")
    ]
    return {"values": found}


def _list_values(model: "ir.Model", glob: str, found: list[dict[str, str]], label: str) -> None:
    from graphopt.base.spelling import nearest
    from graphopt.interface.cutting import typed_values
    from graphopt.report.text import printable

    if not found:
        close = nearest(glob, [value.name or "" for value in typed_values(model, "*")])
        print(
            printable(f"{label}No value matches {glob}." + f" Did you mean {close}?" * bool(close))
        )
    for row in found:
        print(printable(label + "  ".join(map(str, row.values()))))
