"""`optimize`, `verify` and `bench`, for a model or a folder of them."""

import gc
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from graphopt.base.options import BENCH_OPTIONS, Options, Role, StrPath, options_for
from graphopt.check.evidence import Evidence
from graphopt.files.load import ModelSource
from graphopt.folder.ensemble import Ensemble
from graphopt.folder.optimizing import optimize_ensemble
from graphopt.folder.timing import bench_ensemble
from graphopt.folder.verifying import verify_ensemble
from graphopt.ort.worker import WORKER
from graphopt.run.latency import Benchmark, bench_models
from graphopt.run.single import Result as Result
from graphopt.run.single import optimize_model, verify_model


@contextmanager
def _few_collections() -> Iterator[None]:
    """A graph is many objects that all stay alive, and Python would scan them again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 200_000), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_few_collections()
def optimize(model: ModelSource, **options: Any) -> Result:
    """Optimize a model, given as a path or an `onnx.ModelProto`, or a folder of models.

    The options are those of `graphopt optimize`. Raises a `GraphoptError` for bad input, and under
    `strict` for anything that was rejected or could not be checked; the error has the `report`.
    """
    settings = Options(**options)
    WORKER.start()
    if ensemble := Ensemble.of(model, settings, is_fitting=True):
        return optimize_ensemble(ensemble, settings)
    return optimize_model(model, settings)


@_few_collections()
def verify(a: ModelSource, b: ModelSource, **options: Any) -> Evidence:
    """Check that `b` computes what `a` does. The answer is true only if that was verified.

    The options are those of `graphopt verify`. With a budget, such as `min_sqnr`, the outputs have
    to meet that, and need not be equal. With options that change the interface, `b` is compared
    with `a` as `optimize` would present it.
    """
    inspect.signature(verify).bind(a, b, **options)
    settings = Options(**options)
    WORKER.start()
    if ensemble := Ensemble.of(a, settings):
        return verify_ensemble(ensemble, b, settings)
    return verify_model(a, b, settings)


def bench(
    *models: StrPath,
    dim: Mapping[str, int] | None = None,
    shape: Mapping[str, Sequence[int]] | None = None,
    seconds: float = 3.0,
    cuda_graph: bool = False,
    provider: str = "cpu",
    **options: Any,
) -> Benchmark:
    """Time model files, or folders, in turn under ONNX Runtime's default optimizations.

    The options are those of `graphopt bench`. The models run on the first sample of `inputs`, or
    else on made-up values at the sizes that `dim` and `shape` give. `seconds` is the time to spend
    on each comparison; slow models take longer.
    """
    inspect.signature(bench).bind(*models, **options)
    settings = Options(dim=dim or {}, shape=shape or {}, provider=provider, **options)
    if models and (ensemble := Ensemble.of(models[0], settings)):
        return bench_ensemble(ensemble, models, seconds, cuda_graph)
    return bench_models(models, settings, seconds, cuda_graph)


def _with_options(function: Any, names: Sequence[str]) -> None:
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    declared = inspect.signature(Options).parameters
    keywords = (declared[name] for name in names if name not in signature.parameters)
    function.__signature__ = signature.replace(parameters=[*own, *keywords])


_with_options(verify, options_for(Role.VERIFY))
_with_options(bench, BENCH_OPTIONS)
