"""The strength of the checks: every mutant is caught, and no right rewrite raises an alarm."""

import itertools
import re
import zlib

import numpy as np
import onnx
import pytest

import graphopt
from tests.mutants.catalogue import FAMILIES
from tests.mutants.generated import outcomes
from tests.support import parse, propose, run

CONSTANT = re.compile(r"\b(?:[kiv]m?\d\w*|[wp]\d[\dx]*[b-d]?)\b")
SCALES = (1e-7, 1e-3, 1.0, 1e3, 1e6)
MUTANTS = [
    pytest.param(family, mutation, id=f"{family.name}-{number}")
    for family in FAMILIES
    for number, mutation in enumerate(family.mutations)
]


def constant(name):
    kind, text = name[0], name[1:].replace("m", "-").replace("p", ".")
    if kind == "k":
        return np.float32(text)
    if kind in "iv":
        return np.array([int(part) for part in text.split("_")]).reshape(-1 if kind == "v" else ())
    shape = [int(size) for size in re.findall(r"\d+", text)]
    weight = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    return np.abs(weight) + 0.1 if kind == "p" else weight


def build(family, nodes):
    outputs = ", ".join(name for name in "yz" if re.search(rf"\b{name}\b", family.old))
    weights = {name: constant(name) for name in sorted(set(CONSTANT.findall(nodes)))}
    return parse(f"g ({family.inputs}) => ({outputs}) {{ {nodes} }}", family.opset, **weights)


def mutated(family, mutation):
    before, after = mutation.split(" -> ")
    assert before in family.new
    return build(family, family.new.replace(before, after, 1))


def feeds_for(model, sizes, scale, rng):
    chosen, feeds = {}, {}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        shape = [
            dim.dim_value or chosen.setdefault(dim.dim_param, sizes[len(chosen) % len(sizes)])
            for dim in tensor.shape.dim
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.kind == "f":
            reach = np.clip(scale, 1e-2, 10) if dtype == np.float16 else scale
            feeds[info.name] = np.asarray(rng.standard_normal(shape) * reach, dtype)
        else:
            feeds[info.name] = np.asarray(rng.integers(0, 2, shape), dtype)
    return feeds


def differ_plainly(a, b, feeds):
    """Whether plain runs differ by more than rounding, on inputs that `a` accepts."""
    expected = run(a, feeds)
    try:
        actual = run(b, feeds)
    except Exception:
        return True
    for want, got in zip(expected, actual, strict=True):
        if (want.dtype, want.shape) != (got.dtype, got.shape):
            return True
        is_float = want.dtype.kind == "f"
        scale = np.abs(want[np.isfinite(want)]).max(initial=0) if is_float else 0
        margin = 8 * np.finfo(want.dtype).eps * scale if is_float else 0
        if not np.allclose(got, want, rtol=0, atol=margin, equal_nan=True):
            return True
    return False


def test_the_catalogue_is_large_enough():
    assert len(MUTANTS) >= 200


@pytest.mark.parametrize(("family", "mutation"), MUTANTS)
def test_mutant_is_caught(family, mutation, tmp_path):
    old, wrong = build(family, family.old), mutated(family, mutation)

    record, _ = propose(old, wrong, reproducers=tmp_path)
    comparison = graphopt.verify(old, wrong)

    assert record.verdict == "rejected"
    assert record.reproducer and "whole model" not in record.reason
    assert comparison.verdict == "rejected"
    # The mutant is shown to be wrong without graphopt's comparison.
    assert differ_plainly(old, wrong, comparison.difference.inputs)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_right_rewrite_raises_no_alarm(family):
    old, new = build(family, family.old), build(family, family.new)
    rng = np.random.default_rng(0)
    sizes = itertools.cycle([(3, 3, 5), (1, 1, 4)])
    for seed, scale in enumerate(SCALES):
        inputs = feeds_for(old, next(sizes), scale, rng)
        record, report = propose(old, new, inputs=inputs, seed=seed)
        assert record.verdict == "verified", (scale, record.reason)
        assert report.model_check, (scale, report.model_check.reason)


@pytest.mark.parametrize("seed", [1, 2])
def test_generated_mutants_are_caught(seed):
    assert outcomes(30, seed).keys() == {("rejected", "sampled")}
