"""`graphopt verify`."""

from pathlib import Path
from typing import Annotated

import typer

from graphopt.base.errors import CheckError, UncheckedError
from graphopt.cli import flags
from graphopt.cli.output import console, print_json, progress
from graphopt.ort.worker import WORKER


def verify(
    a: Annotated[Path, typer.Argument(metavar="A", help="The reference model.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The model to compare with it.")],
    inputs: flags.Inputs = None,
    min_sqnr: flags.MinSqnr = None,
    max_kl: flags.MaxKl = None,
    min_agreement: flags.MinAgreement = None,
    metric: flags.Metric = None,
    max_metric: flags.MaxMetric = None,
    io_type: flags.IoTypes = None,
    dim: flags.Dims = None,
    shape: flags.Shapes = None,
    outputs: flags.Outputs = None,
    start_at: flags.StartAt = None,
    dynamic: flags.Dynamic = None,
    rename: flags.Renames = None,
    take_pixels: flags.TakePixels = None,
    image_mean: flags.ImageMean = None,
    image_std: flags.ImageStd = None,
    image_config: flags.ImageConfig = None,
    io_layout: flags.IoLayout = None,
    opset: Annotated[
        int | None, flags.flag("As given to optimize; it changes nothing.", "N")
    ] = None,
    enable: Annotated[
        flags.Names, flags.flag("Apply these edits of installed plugins.", "A,B")
    ] = None,
    provider: flags.Provider = "auto",
    seed: flags.Seed = 0,
    plugins: flags.Plugins = None,
    custom_ops: flags.CustomOps = None,
    save_inputs: Annotated[
        Path | None, flags.flag("Write the inputs that expose a difference.", "FILE.npz")
    ] = None,
    quiet: flags.Quiet = False,
    json: flags.Json = False,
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
        comparison = api.verify(a, b, **flags.shared_options(locals()))
    if save_inputs and comparison.difference:
        write_atomically(save_inputs, archive(comparison.difference.inputs))
    if json:
        print_json(plain(comparison))
    elif not quiet:
        show_comparison(console(), comparison)
    if comparison.verdict is Verdict.REJECTED:
        raise CheckError(f"the models differ: {comparison.reason}")
    if comparison.verdict is Verdict.UNCHECKED:
        raise UncheckedError(f"the models could not be compared: {comparison.reason}")
