"""Flags that several commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from graphopt.base.errors import InputError


def flag(help: str, metavar: str, *names: str) -> Any:

    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx or .onnxtxt file.")]
Inputs = Annotated[
    Path | None, flag("Real inputs: an .npz, a folder of them, or test_data_set_N folders.", "PATH")
]
Provider = Annotated[str, flag("Where checks run: auto (default), cpu, cuda or webgpu.", "NAME")]
Seed = Annotated[int, typer.Option(metavar="N", min=0, help="The seed of all probes.")]
Plugins = Annotated[list[Path] | None, flag("Load a plugin from a file.", "FILE.py", "--plugin")]
CustomOps = Annotated[
    list[Path] | None, flag("Load an ONNX Runtime operator library for the checks.", "LIB")
]
Reports = Annotated[
    list[Path] | None, flag("Write a report: .json, .md or .html. Repeatable.", "FILE", "--report")
]
Dims = Annotated[list[str] | None, flag("Fix a named size of the inputs.", "NAME=N", "--dim")]
Shapes = Annotated[list[str] | None, flag("Fix an input's shape.", "INPUT=1,3,224,224", "--shape")]
MinSqnr = Annotated[
    list[str] | None, flag("The least SQNR of each float output, or of some.", "[OUTPUT=]DB")
]
MaxKl = Annotated[list[str] | None, flag("The largest KL divergence of logits.", "[OUTPUT=]NATS")]
Metric = Annotated[str | None, flag("Your own measure of the error.", "FILE.py:FUNCTION")]
MaxMetric = Annotated[float | None, flag("The largest mean of --metric.", "ERROR")]
IoTypes = Annotated[
    list[str] | None, flag("Change the type of inputs and outputs.", "GLOB=float16", "--io-type")
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]
Json = Annotated[bool, switch("--json", "Print JSON on standard output, and nothing else there.")]


def names(arguments: Iterable[str] | None) -> list[str]:
    """The names given by a flag that may be repeated and takes lists with commas."""
    parts = (part.strip() for argument in arguments or () for part in argument.split(","))
    return [part for part in parts if part]


def pairs(name: str, form: str, arguments: Iterable[str] | None) -> dict[str, str]:
    """The arguments of a flag that takes KEY=VALUE."""
    settings: dict[str, str] = {}
    for argument in arguments or ():
        key, equals, setting = argument.partition("=")
        if not (equals and key.strip()):
            raise InputError(f"cannot read {name} {argument}; write {form}")
        settings[key.strip()] = setting
    return settings


def limits(name: str, arguments: Iterable[str] | None) -> dict[str, float] | float | None:
    """The arguments of a flag that takes a number, for all outputs or as OUTPUT=NUMBER."""
    found = {}
    for argument in arguments or ():
        glob, _, number = argument.rpartition("=")
        try:
            found[glob.strip() or "*"] = float(number)
        except ValueError:
            raise InputError(
                f"cannot read {name} {argument}; write a number with a point for decimals, or "
                "OUTPUT=NUMBER"
            ) from None
    return found["*"] if list(found) == ["*"] else found or None
