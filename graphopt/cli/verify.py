"""`graphopt verify`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from graphopt.base.errors import CheckError, UncheckedError
from graphopt.base.options import Role, options_for
from graphopt.cli import flags
from graphopt.cli.output import console, print_json, progress
from graphopt.ort.worker import WORKER


@flags.taking(
    *options_for(Role.VERIFY),
    opset="As given to optimize; it changes nothing.",
    enable="Apply these edits of installed plugins.",
    skip="Leave out these edits of plugins.",
)
def verify(
    a: Annotated[Path, typer.Argument(metavar="A", help="The reference model or folder.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The one to compare with it.")],
    *,
    save_inputs: Annotated[
        Path | None, flags.flag("Write the inputs that expose a difference.", "FILE.npz")
    ] = None,
    quiet: flags.Quiet = False,
    json: flags.Json = False,
    **options: Any,
) -> None:
    """Check that two models compute the same."""
    WORKER.start()  # It loads ONNX Runtime while this process loads onnx.
    from graphopt import api
    from graphopt.check.evidence import Verdict
    from graphopt.check.reproducer import archive
    from graphopt.files.atomic import write_atomically
    from graphopt.report.data import plain
    from graphopt.report.terminal import show_comparison

    with progress(quiet=quiet):
        comparison = api.verify(a, b, **options)
    findings = (comparison.difference, *comparison.runtimes)
    exposing = [each.inputs for each in findings if each is not None and each.inputs]
    if save_inputs and exposing:
        write_atomically(save_inputs, archive(exposing[0]))
    if json:
        print_json(plain(comparison))
    elif not quiet:
        show_comparison(console(), comparison)
    if comparison.verdict is Verdict.REJECTED:
        raise CheckError(f"the models differ: {comparison.reason}")
    if comparison.verdict is Verdict.UNCHECKED:
        raise UncheckedError(f"the models could not be compared: {comparison.reason}")
