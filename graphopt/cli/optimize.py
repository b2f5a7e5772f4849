"""`graphopt optimize`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from graphopt.base.errors import GraphoptError
from graphopt.base.units import counted, parse_size
from graphopt.cli import flags
from graphopt.cli.flags import Names, flag, switch
from graphopt.cli.output import complain, console, log, progress
from graphopt.ort.worker import WORKER
from graphopt.report.text import printable

if TYPE_CHECKING:
    from graphopt.api import Result
    from graphopt.report.data import Report


def optimize(
    model: flags.Model,
    output: Annotated[Path, flag("Where to write the result.", "OUT", "--output", "-o")],
    target: Annotated[
        str, flag("portable (default), ort-cpu, ort-cuda, tensorrt, or a plugin's.", "NAME")
    ] = "portable",
    opset: Annotated[int | None, flag("Raise or lower the model to this opset.", "N")] = None,
    passes: Annotated[Names, flag("Run only these passes.", "A,B")] = None,
    enable: Annotated[Names, flag("Run these passes too.", "A,B")] = None,
    skip: Annotated[Names, flag("Leave out these passes.", "A,B")] = None,
    keep: Annotated[Names, flag("Leave alone the nodes whose names match.", "NODE_GLOB")] = None,
    settings: Annotated[Names, flag("Set a pass's option.", "PASS.OPTION=VALUE", "--set")] = None,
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
    layout: Annotated[
        str | None, flag("The layout inside, for ort-cuda (default: nhwc).", "nhwc|nchw")
    ] = None,
    fold_limit: Annotated[
        str | None, flag("How much folding may grow the model, as in 1MB.", "SIZE")
    ] = None,
    int8: Annotated[str | None, flag("Quantize: auto, dynamic, static or weights.", "MODE")] = None,
    int4: Annotated[
        bool, switch("--int4", "Store weights in 4 bits, sensitive ones in 8.")
    ] = False,
    float16: Annotated[bool, switch("--float16", "Convert to float16 what can bear it.")] = False,
    io_type: flags.IoTypes = None,
    calibration: Annotated[
        Path | None, flag("Real samples for the budget, in the forms of --inputs.", "PATH")
    ] = None,
    min_sqnr: flags.MinSqnr = None,
    max_kl: flags.MaxKl = None,
    min_agreement: flags.MinAgreement = None,
    metric: flags.Metric = None,
    max_metric: flags.MaxMetric = None,
    reduce_range: Annotated[bool, switch("--reduce-range", "Use 7-bit weights.")] = False,
    full_range: Annotated[
        bool, switch("--full-range", "Use all int8 levels, which saturate on x86 without VNNI.")
    ] = False,
    tune: Annotated[
        bool, switch("--tune", "Time the target's optional passes here, and keep the winners.")
    ] = False,
    threads: Annotated[int, flag("The threads that models are timed on (default: 1).", "N")] = 1,
    no_bench: Annotated[
        bool, switch("--no-bench", "Do not time an ort-cpu result against the original.")
    ] = False,
    inputs: flags.Inputs = None,
    provider: flags.Provider = "auto",
    seed: flags.Seed = 0,
    strict: Annotated[
        bool, switch("--strict", "Fail if anything is rejected or unchecked, or a plugin fails.")
    ] = False,
    allow_unchecked: Annotated[
        bool, switch("--allow-unchecked", "Commit rewrites that could not be checked.")
    ] = False,
    plugins: flags.Plugins = None,
    custom_ops: flags.CustomOps = None,
    reports: flags.Reports = None,
    reproducers: Annotated[
        Path | None, flag("Where rejections leave files (default: OUT.reproducers).", "DIR")
    ] = None,
    quiet: flags.Quiet = False,
    json: flags.Json = False,
) -> None:
    """Optimize a model. Only rewrites that check out are kept."""
    WORKER.start()  # It loads ONNX Runtime while this process loads onnx.
    from graphopt import api
    from graphopt.report.files import check_destinations

    shared = flags.shared_options(locals())
    reports = reports or []
    check_destinations(model, output, reports)
    try:
        with progress(quiet=quiet):
            result = api.optimize(
                model,
                **shared,
                target=target,
                passes=None if passes is None else flags.names(passes),
                skip=flags.names(skip),
                keep=keep or (),
                pass_options=flags.pairs("--set", "PASS.OPTION=VALUE", settings),
                layout=layout,
                fold_limit=None if fold_limit is None else parse_size(fold_limit),
                int8=int8,
                calibration=calibration,
                int4=int4,
                float16=float16,
                reduce_range=reduce_range,
                full_range=full_range,
                tune=tune,
                threads=threads,
                strict=strict,
                allow_unchecked=allow_unchecked,
                reproducers=reproducers or f"{output}.reproducers",
            )
            # Before the result is saved, which may replace the original.
            speed = None if no_bench or quiet or json else _speed(result, threads)
            result.save(output)
    except GraphoptError as error:
        if error.report is not None:
            conclude(error.report, model.name, reports, quiet=quiet, json=json, error=str(error))
        raise
    conclude(result.report, model.name, reports, quiet=quiet, json=json)
    if not (quiet or json):
        print(f"Wrote {', '.join(map(str, [output, *reports]))}")
    if speed:
        print(printable(speed))


def _speed(result: "Result", threads: int) -> str | None:
    if result._timer is None:
        return None
    log.info("timing the result; --no-bench skips that")
    try:
        speedup = result._timer()
    except GraphoptError as error:
        return f"The speed-up could not be measured: {error}"
    advice = "; --tune finds the passes that cost time" * speedup.is_loss
    return f"Speed-up over the original, on {counted(threads, 'thread')}: {speedup}{advice}"


def conclude(
    report: "Report", title: str, files: Sequence[Path], *, quiet: bool, json: bool, error: str = ""
) -> None:
    """Write the report to `files`, and show as much of it as was asked for."""
    from graphopt.report.files import write_reports
    from graphopt.report.terminal import show_report
    from graphopt.report.wording import warnings

    write_reports(report, title, files)
    if json:
        print(report.to_json(), end="")
    elif not quiet:
        show_report(console(), report, title)
    for line in warnings(report):
        if line not in error:
            complain(f"warning: {line}")
