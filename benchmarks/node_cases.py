"""Optimizes ONNX's own node test cases, and judges each result by plain ONNX Runtime runs.

python -m benchmarks.node_cases [--match REGEX] [--every N] [--target NAME] [--opset N]
"""

import argparse
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import graphopt

from .tables import print_setting, print_table, progress

EXPECTED = "Gives the case's expected outputs"
AS_ORIGINAL = "Gives the original's outputs, where ORT misses the expected ones"
RANDOM = "Random, and still runs"
UNRUNNABLE = "ORT cannot run it; still valid, and reported as unchecked if ORT cannot load it"
FAILED = "Failed"

_RANDOM_OPERATORS = re.compile("Random.*|Bernoulli|Multinomial|Dropout")


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict[str, Any]
    expected: list[Any]
    rtol: float
    atol: float


class Wrong(Exception):
    pass


def collect() -> Iterator[Case]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        cases = collect_testcases(None)
    for case in cases:
        inputs, outputs = case.data_sets[0]
        names = [info.name for info in case.model.graph.input]
        feeds = dict(zip(names, map(_plain, inputs), strict=True))
        yield Case(case.name, case.model, feeds, list(map(_plain, outputs)), case.rtol, case.atol)


def with_constant_inputs(case: Case) -> Case:
    model, feeds = _freeze(case.model, case.feeds, lambda array: True)
    return replace(case, name=f"{case.name} (constant inputs)", model=model, feeds=feeds)


def judge(case: Case, **options: Any) -> str:
    """Which of the good outcomes the case has. Raises if it has none."""
    before = _run(case.model, case.feeds)
    inputs = None if before is None else case.feeds
    result = graphopt.optimize(case.model, inputs=inputs, **options)
    optimized = result.model
    report = result.report.to_dict()
    if rejected := [entry for entry in report["rewrites"] if entry["verdict"] == "rejected"]:
        raise Wrong(f"a proposal was rejected: {rejected[0]}")
    if report["problems"]:
        raise Wrong(report["problems"][0])
    if _is_valid(case.model) and not _is_valid(optimized):
        raise Wrong("the result fails onnx.checker")
    after = _run(optimized, case.feeds)
    if before is None:
        if after is not None and not _close(after, case.expected, case):
            raise Wrong("the result runs, unlike the original, and is wrong")
        if _session(case.model) is None and report["model_check"]["verdict"] != "unchecked":
            raise Wrong("ORT cannot load the original, yet the report does not say unchecked")
        return UNRUNNABLE
    if after is None:
        raise Wrong("the result does not run")
    if report["model_check"]["verdict"] != "verified":
        raise Wrong(f"the result was not checked: {report['model_check']['reason']}")
    if _close(after, case.expected, case):
        return EXPECTED
    if not _close(before, case.expected, case):
        if _close(after, before, case):
            return AS_ORIGINAL
        if any(_RANDOM_OPERATORS.fullmatch(node.op_type) for node in case.model.graph.node):
            return RANDOM
    raise Wrong("the outputs differ")


def _plain(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if value is None else np.asarray(value)


def _is_exotic(dtype: np.dtype) -> bool:
    """Whether this is bfloat16, int4 or another type that ORT's NumPy interface lacks."""
    return dtype.type.__module__ == "ml_dtypes"


def _freeze(model: onnx.ModelProto, feeds: dict[str, Any], wanted) -> tuple[onnx.ModelProto, dict]:
    """A copy in which the `wanted` tensor inputs are initializers, and the other feeds."""
    frozen = onnx.ModelProto.FromString(model.SerializeToString())
    remaining = dict(feeds)
    for info in model.graph.input:
        if info.type.HasField("tensor_type") and wanted(feeds[info.name]):
            array = remaining.pop(info.name)
            frozen.graph.initializer.append(numpy_helper.from_array(array, info.name))
            frozen.graph.input.remove(info)
            frozen.ir_version = max(frozen.ir_version, 4)
    return frozen, remaining


def _run(model: onnx.ModelProto, feeds: dict[str, Any]) -> list[Any] | None:
    """The outputs, exotic ones as float32, with ORT's optimizations off. None if ORT fails."""
    model, feeds = _freeze(model, feeds, lambda array: _is_exotic(array.dtype))
    for info in model.graph.output:
        tensor = info.type.tensor_type
        if tensor.elem_type and _is_exotic(helper.tensor_dtype_to_np_dtype(tensor.elem_type)):
            wide = f"{info.name}_as_float"
            cast = helper.make_node("Cast", [info.name], [wide], to=TensorProto.FLOAT)
            model.graph.node.append(cast)
            info.name, tensor.elem_type = wide, TensorProto.FLOAT
    session = _session(model)
    try:
        return session and session.run(None, feeds)
    except Exception:  # ORT's errors share no narrower base class.
        return None


def _session(model: onnx.ModelProto):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception:
        return None


def _close(found: Any, wanted: Any, case: Case) -> bool:
    if isinstance(wanted, list):
        same_length = isinstance(found, list) and len(found) == len(wanted)
        return same_length and all(_close(f, w, case) for f, w in zip(found, wanted, strict=True))
    if found is None or wanted is None:
        return found is wanted
    if wanted.dtype.kind in "OU":
        return np.array_equal(found.astype(str), wanted.astype(str))
    if _is_exotic(wanted.dtype):
        wanted = wanted.astype(np.float32)
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if wanted.dtype.kind != "f":
        return np.array_equal(found, wanted)
    return np.allclose(found, wanted, case.rtol, case.atol, equal_nan=True)


def _is_valid(model: onnx.ModelProto) -> bool:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only cases whose name has this pattern")
    parser.add_argument("--every", type=int, default=1, help="only every Nth case")
    parser.add_argument("--target", default="portable")
    parser.add_argument("--opset", type=int, help="upgrade to this opset; newer cases are left out")
    arguments = parser.parse_args()

    cases = [case for case in collect() if re.search(arguments.match, case.name)]
    if arguments.opset:
        cases = [case for case in cases if 7 <= _opset(case.model) <= arguments.opset]
    plain, constant = Counter(), Counter()
    for case in cases[:: arguments.every]:
        for counts, form in ((plain, case), (constant, with_constant_inputs(case))):
            try:
                counts[judge(form, target=arguments.target, opset=arguments.opset)] += 1
            except Exception as error:  # one case's crash must not hide the others
                counts[FAILED] += 1
                progress(f"{form.name}: {type(error).__name__}: {error}")
    print_setting(["graphopt", "onnx"])
    outcomes = (EXPECTED, AS_ORIGINAL, RANDOM, UNRUNNABLE, FAILED)
    rows = [(outcome, plain[outcome], constant[outcome]) for outcome in outcomes]
    print_table("Node test cases", ["Outcome", "As it is", "Constant inputs"], rows)
    sys.exit(1 if plain[FAILED] or constant[FAILED] else 0)


def _opset(model: onnx.ModelProto) -> int:
    return next((opset.version for opset in model.opset_import if not opset.domain), 0)


if __name__ == "__main__":
    main()
