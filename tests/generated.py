"""Generated graphs through every target.

The long run is `python -m tests.generated --minutes 30`.
"""

import argparse
import itertools
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import onnx
from graphopt_passes.targets import TARGETS
from hypothesis import HealthCheck, Phase, given, seed, settings

import graphopt
from graphopt.testing.strategies import examples
from tests import support

_EXAMPLES_PER_SEED = 40


def check(example, target):
    model = example.model
    is_too_old = target == "tensorrt" and model.opset_import[0].version < 9
    options = {"target": target, "opset": 9 if is_too_old else None}
    result = graphopt.optimize(model, **options)
    assert not result.report.problems, result.report.problems
    refused = [record for record in result.report.rewrites if record.verdict != "verified"]
    assert not refused, [f"{r.pass_name}/{r.rule} was {r.verdict}: {r.reason}" for r in refused]
    assert result.report.model_check, result.report.model_check.reason
    assert _interface(result.model) == _interface(model)
    # Plain ONNX Runtime has no CPU kernels for what only CUDA runs.
    if not any(record.definitions for record in result.report.rewrites):
        for sample in example.samples:
            _assert_close(support.run(model, sample), support.run(result.model, sample))
    again = graphopt.optimize(model, **options)
    assert again.model.SerializeToString() == result.model.SerializeToString(), "other bytes"
    second = graphopt.optimize(result.model, **options).report.rewrites
    assert not second, [f"a second run applied {r.pass_name}/{r.rule}" for r in second]


def _interface(model):
    outputs = [(value.name, value.type.tensor_type.elem_type) for value in model.graph.output]
    return list(model.graph.input), outputs


def _assert_close(expected, actual):
    for want, got in zip(expected, actual, strict=True):
        tolerance = 5e-2 if want.dtype == np.float16 else 2e-4
        limit = tolerance * max(1, np.abs(want).max())
        np.testing.assert_allclose(got, want, rtol=0, atol=limit, strict=True)


def for_examples(function, *, count, start, **choices):
    """Call `function` on `count` examples, always the same ones for one `start`."""
    configure = settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Shrinking a failure would take minutes.
        suppress_health_check=list(HealthCheck),
    )
    seed(start)(configure(given(example=examples(**choices))(function)))()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--failures", type=Path, default=Path("build/failures"), help="a folder")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    targets = itertools.cycle(target.name for target in TARGETS)
    passed = []

    def attempt(example):
        if time.monotonic() > deadline:
            return
        target = next(targets)
        try:
            check(example, target)
            passed.append(True)
        except Exception:
            passed.append(False)
            _keep(example, arguments.failures / f"{arguments.seed}-{len(passed)}-{target}.onnx")

    for start in itertools.count(1000 * arguments.seed):
        if time.monotonic() > deadline:
            break
        dtypes = ["float32"] * 4 + ["float16"]
        for_examples(attempt, count=_EXAMPLES_PER_SEED, start=start, max_steps=16, dtypes=dtypes)
    print(f"{len(passed)} graphs, {passed.count(False)} failed")
    return int(not all(passed))


def _keep(example, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(example.model, path)
    path.with_suffix(".txt").write_text(f"{traceback.format_exc()}\n{example!r}", encoding="utf-8")
    print(path, " ".join(str(sys.exception()).split())[:300], flush=True)


if __name__ == "__main__":
    sys.exit(main())
