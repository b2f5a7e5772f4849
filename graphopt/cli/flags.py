"""Flags that several commands share, and those that follow from the declaration of the options."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from graphopt.base.options import FLAGS, Flag, is_set

Command = Callable[..., None]


def flag(help: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


Model = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An .onnx or .onnxtxt file, or a folder.")
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]
Json = Annotated[bool, switch("--json", "Print JSON on standard output, and nothing else there.")]


def taking(*names: str, **own_help: str) -> Callable[[Command], Command]:
    """Give a command the flags of these options. It gets those that were used, by keyword.

    They are listed between the command's positional parameters and its keyword-only ones.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(**arguments: Any) -> None:
            for name in names:
                if is_set(given := arguments.pop(name)):
                    arguments[name] = FLAGS[name].parse(given) if FLAGS[name].reader else given
            command(**arguments)

        own = inspect.signature(command).parameters.values()
        parameters = [each for each in own if each.kind is each.POSITIONAL_OR_KEYWORD]
        parameters += (_parameter(name, FLAGS[name], own_help.get(name)) for name in names)
        parameters += (each for each in own if each.kind is each.KEYWORD_ONLY)
        with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_options.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_options

    return decorate


def _parameter(name: str, declared: Flag, help: str | None) -> inspect.Parameter:
    kind: Any = (get_args(declared.kind) or [declared.kind])[0]
    kind = kind if kind in (bool, int, float) else str
    option = flag(help or declared.help, declared.placeholder, declared.name)
    annotation: Any = Annotated[(list[str] if declared.reader else kind) | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
