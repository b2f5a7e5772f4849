"""What values hold on the fitting samples, in whichever graph they lie."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from graphopt import Array, Rewriter, Value


def observed(
    rw: Rewriter, values: Iterable[Value], summary: Callable[[Value], Value] = lambda value: value
) -> Iterator[tuple[int, dict[Value, Array]]]:
    """For each graph, the samples that reach it, numbered, with the `summary` of its values."""
    graphs = {value: value.graph or rw.model.graph for value in values}
    for graph in dict.fromkeys(graphs.values()):
        own = [value for value in graphs if graphs[value] is graph]
        for number, found in enumerate(rw.calibration.observe(graph, list(map(summary, own)))):
            yield number, {v: np.asarray(x, np.float32) for v, x in zip(own, found, strict=True)}


def peaks_of(rw: Rewriter, values: Iterable[Value]) -> dict[Value, float]:
    """The largest magnitude of each. It is infinite for NaN, and where no sample reaches it."""
    wanted, peaks = dict.fromkeys(values, np.inf), dict[Value, float]()
    for _, found in observed(rw, wanted, lambda v: rw.op.ReduceMax(rw.op.Abs(v), keepdims=0)):
        for value, peak in found.items():
            peaks[value] = max(peaks.get(value, 0), np.inf if np.isnan(peak) else float(peak))
    return wanted | peaks
