"""Flags that several commands share."""

import re
from collections.abc import Iterable, Mapping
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
    Path | None, flag("Real inputs: .npz files, pictures, or test_data_set_N folders.", "PATH")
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
MinAgreement = Annotated[
    list[str] | None, flag("The least share of equal labels, or top-1.", "[OUTPUT=]SHARE")
]
Metric = Annotated[str | None, flag("Your own measure of the error.", "FILE.py:FUNCTION")]
MaxMetric = Annotated[float | None, flag("The largest mean of --metric.", "ERROR")]
IoTypes = Annotated[
    list[str] | None, flag("Change the type of inputs and outputs.", "GLOB=float16", "--io-type")
]
Names = list[str] | None
Outputs = Annotated[Names, flag("Keep only these outputs, or inner values.", "A,B")]
StartAt = Annotated[Names, flag("Make these inner values the inputs.", "A,B")]
Dynamic = Annotated[Names, flag("Free a fixed size, as in x:0=batch.", "INPUT:AXIS=NAME")]
Renames = Annotated[Names, flag("Rename an input or output.", "OLD=NEW")]
TakePixels = Annotated[str | None, flag("Take uint8 NHWC pictures: rgb or bgr.", "ORDER")]
ImageMean = Annotated[str | None, flag("The mean of pictures, from 0 to 1.", "R,G,B")]
ImageStd = Annotated[str | None, flag("The deviation of pictures, from 0 to 1.", "R,G,B")]
ImageConfig = Annotated[Path | None, flag("A preprocessor_config.json, for pictures.", "FILE")]
IoLayout = Annotated[str | None, flag("The layout of image inputs and outputs.", "nhwc|nchw")]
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


def shared_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that `optimize` and `verify` both take, from a command's arguments by name."""
    from graphopt.interface.ports import parse_dims, parse_shapes

    as_given = """inputs provider seed opset metric max_metric io_layout take_pixels image_mean
        image_std image_config""".split()
    return {
        **{name: given[name] for name in as_given},
        **{name: names(given[name]) for name in ("enable", "outputs", "start_at", "dynamic")},
        **{name: given[name] or () for name in ("plugins", "custom_ops")},
        "dim": parse_dims(given["dim"] or ()),
        "shape": parse_shapes(given["shape"] or ()),
        "rename": pairs("--rename", "OLD=NEW", _each_pair(given["rename"])),
        "io_type": pairs("--io-type", "GLOB=float16", _each_pair(given["io_type"])),
        "min_sqnr": limits("--min-sqnr", given["min_sqnr"]),
        "max_kl": limits("--max-kl", given["max_kl"]),
        "min_agreement": limits("--min-agreement", given["min_agreement"]),
    }


def _each_pair(arguments: Iterable[str] | None) -> list[str]:
    """A comma parts two pairs, but may also be in a name."""
    split = (names([each]) if each.count("=") > 1 else [each] for each in arguments or ())
    return [re.sub(r"\s*=\s*", "=", pair).strip() for several in split for pair in several]
