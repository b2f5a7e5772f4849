"""Error against the original by plain ONNX Runtime runs, with no code of graphopt's."""

import math
import os
from pathlib import Path

import numpy as np

from .models import CorpusModel, Feeds
from .variants import variants

Outputs = list[np.ndarray]


class Reference:
    """The original's outputs, with ORT's optimizations off, on the input sets that it accepts."""

    def __init__(self, model: CorpusModel) -> None:
        session = _session(model.path, optimized=False)
        runs = {label: (feeds, _run(session, feeds)) for label, feeds in variants(model).items()}
        self.cases = {label: run for label, run in runs.items() if run[1] is not None}

    def errors(self, path: Path) -> dict[str, float]:
        """The relative error on each input set, with ORT's optimizations on as users have them."""
        try:
            session = _session(path, optimized=True)
        except Exception:  # ORT's errors share no narrower base class.
            return dict.fromkeys(self.cases, math.inf)
        return {
            label: relative_error(expected, _run(session, feeds))
            for label, (feeds, expected) in self.cases.items()
        }


def relative_error(expected: Outputs, actual: Outputs | None) -> float:
    """The largest difference as a share of its output's largest value; inf if not comparable."""
    if actual is None or [a.shape for a in actual] != [e.shape for e in expected]:
        return math.inf
    return max(_output_error(e, a) for e, a in zip(expected, actual, strict=True))


def _output_error(expected: np.ndarray, actual: np.ndarray) -> float:
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return math.inf
    expected, actual = (array[finite].astype(np.float64) for array in (expected, actual))
    difference = np.abs(expected - actual).max(initial=0)
    scale = np.abs(expected).max(initial=0) or 1
    return math.inf if np.isnan(difference) else float(difference / scale)


def _session(path: Path, *, optimized: bool):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _run(session, feeds: Feeds) -> Outputs | None:
    try:
        return session.run(None, feeds)
    except Exception:  # ORT's errors share no narrower base class.
        return None
