"""Small models on which an earlier rule or check went wrong. Each opens with its story."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import graphopt
from tests.support import operators, parse, random_feeds

FOLDER = Path(__file__).parent / "faults"
EXACT = {
    "attention_float32_core": {},
    "broadcast_one_weight": {},
    "ceil_after_if": {},
    "ceil_behind_reduce_max": {},
    "ceil_resampled_length": {},
    "conv_transpose_1d_empty_batch": {"target": "ort-cpu"},
    "float16_shift_then_scale": {},
    "group_norm_flat_image": {},
    "one_hot_large_id": {},
    "recurrent_cell_overridable_weights": {"seed": 2},
    "resize_mask": {},
    "roi_align_old_inputs": {"inputs": FOLDER / "roi_align_old_inputs.npz", "strict": True},
    "same_name_two_lengths": {},
    "scaler_constant_column": {},
    "shared_name_three_and_two": {},
    "untaken_branch": {"inputs": FOLDER / "untaken_branch.npz"},
}


def original(name):
    return onnx.parser.parse_model((FOLDER / f"{name}.onnxtxt").read_text())


def optimize(name, **options):
    result = graphopt.optimize(FOLDER / f"{name}.onnxtxt", **options)
    assert not result.report.problems
    assert [r.reason for r in result.report.rewrites if r.verdict != "verified"] == []
    return result


def deployed(model, feeds, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return session.run(None, feeds)


def assert_same(before, after, feeds):
    for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL"):
        for want, got in zip(*(deployed(m, feeds, level) for m in (before, after)), strict=True):
            margin = 2e-3 if want.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(got, want, margin, margin, strict=True)


@pytest.mark.parametrize("name", EXACT)
def test_the_result_is_the_originals(name):
    result = optimize(name, **EXACT[name])
    assert result.report.model_check, result.report.model_check.reason
    assert_same(original(name), result.model, dict(np.load(FOLDER / f"{name}.npz")))


@pytest.mark.parametrize("seed", range(4))
def test_an_input_on_which_the_original_differs_from_itself_is_dropped(seed):
    assert optimize("unrepeatable_made_up_size", seed=seed).report.model_check


def test_inputs_of_one_name_that_are_many_and_mixed():
    names = [f"x{n}" for n in range(9)]
    first = ["x1", "x2", "x4", "x7"]
    second = [name for name in names if name not in first]
    model = parse(f"""g ({", ".join(f"float[1,N] {name}" for name in names)}) => (y) {{
        a = Concat<axis=0>({", ".join(first)}) b = Concat<axis=0>({", ".join(second)})
        n = Shape<start=1>(x1) m = Shape<start=1>(x0) d = Sub(n, m) f = Cast<to=1>(d)
        s = ReduceSum(a) t = ReduceSum(b) y = Sum(s, t, f) }}""")
    feeds = {name: np.ones((1, 3 if name in first else 5), np.float32) for name in names}
    assert_same(model, graphopt.optimize(model, strict=True).model, feeds)


def test_true_float16_does_not_overflow():
    name = "float16_shift_then_scale"
    feeds = dict(np.load(FOLDER / f"{name}.npz"))
    want, got = (
        ReferenceEvaluator(m).run(None, feeds) for m in (original(name), optimize(name).model)
    )
    np.testing.assert_array_equal(got, want)


def test_a_search_still_finds_the_inputs_of_its_body():
    name = "search_body_input_renamed"
    feeds = dict(np.load(FOLDER / f"{name}.npz"))
    want, got = (
        deployed(m, feeds, "ORT_ENABLE_ALL")[0] for m in (original(name), optimize(name).model)
    )
    # ONNX Runtime leaves what follows the end token unwritten.
    np.testing.assert_array_equal(got[:, :4], want[:, :4])


def test_fusions_that_are_right_stay():
    assert "GroupNormalization" in operators(optimize("group_norm_flat_image").model)
    report = optimize("untaken_branch", **EXACT["untaken_branch"]).report
    assert report.after.operators["Attention"] == 1


@pytest.mark.parametrize("name", ["function_constant_shape_unknown_operator", "slice_scalar_end"])
def test_a_model_that_cannot_run_meets_no_fault(name):
    assert optimize(name).report.model_check.verdict == "unchecked"


@pytest.mark.parametrize(
    "steps",
    [
        "a = Mul(x, k) b = Mul(a, third) y = Floor(b)",
        "a = Mul(x, k) b = Div(a, k) c = Add(b, third) y = Cast<to=7>(c)",
        "r = Reciprocal(x) a = Mul(k, r) y = Round(a)",
    ],
)
def test_arithmetic_ahead_of_a_step_is_not_regrouped(steps):
    model = parse(
        f"g (float[N] x) => (y) <float k = {{3}}, float third = {{0.3333}}> {{ {steps} }}"
    )
    assert {record.rule for record in graphopt.optimize(model).report.rewrites} <= {"dead_code"}


@pytest.mark.parametrize("given", [None, {"a": (3, 4), "b": (1, 4)}])
def test_one_name_for_two_sizes(given):
    join = "y = Mul(scaled, b)" if given else "y = Concat<axis=0>(scaled, b)"
    model = parse(f"""g (float[N,4] a, float[N,4] b) => (y) {{
        n = Shape<end=1>(a) m = Shape<end=1>(b) d = Sub(n, m) f = Cast<to=1>(d)
        scaled = Add(a, f) {join} }}""")
    feeds = {n: np.ones(s, np.float32) for n, s in (given or {"a": (3, 4), "b": (5, 4)}).items()}
    result = graphopt.optimize(model, inputs=given and feeds, strict=True)
    assert_same(model, result.model, feeds)


@pytest.mark.parametrize(
    ("x", "target", "channels", "bias", "left"),
    [
        ("N,6", [-1, 3, 2, 2], 3, "Identity(m)", {"Gemm": 1, "Reshape": 1}),
        ("N,T,6", [-1, 12], 12, "Identity(m)", {"MatMul": 1, "Add": 1, "Reshape": 1}),
        ("N,T,6", [-1, 12], 12, "Add(m, b)", {"MatMul": 1, "Add": 1, "Reshape": 1}),
    ],
)
def test_batch_norm_folds_across_a_reshape(x, target, channels, bias, left):
    rng = np.random.default_rng(0)
    model = parse(
        f"""g (float[{x}] x) => (y) {{ m = MatMul(x, w) a = {bias} r = Reshape(a, to)
            y = BatchNormalization(r, p, q, q, p) }}""",
        w=rng.standard_normal((6, 12), np.float32),
        b=rng.standard_normal(12, np.float32),
        to=np.array(target),
        p=rng.random(channels, np.float32) + 0.5,
        q=rng.standard_normal(channels, np.float32),
    )
    result = graphopt.optimize(model, strict=True).model
    assert operators(result) == left
    assert_same(model, result, random_feeds(model))


@pytest.mark.parametrize("target", ["portable", "ort-cuda"])
def test_a_resize_to_the_size_of_another_tensor_can_be_converted(target):
    model = parse(
        """g (float[N,4,H,W] x, float[N,4,h,w] m) => (y) {
            c = Conv(x, k) s = Shape(c) r = Resize(m, "", "", s) y = Conv(r, k) }""",
        k=np.random.default_rng(0).standard_normal((4, 4, 1, 1), np.float32),
    )
    options = {"float16": True, "inputs": random_feeds(model), "provider": "cpu"}
    options["pass_options"] = {"float16.arithmetic": True}
    assert graphopt.optimize(model, target=target, strict=True, **options).report.accuracy.is_met


@pytest.mark.parametrize("cut", ["s", "p", "probs"])
def test_a_cut_after_a_classical_operator_has_a_shape(cut):
    result = optimize("sk_zipmap_cut", outputs=["label", cut]).model
    onnx.checker.check_model(result, full_check=True)
    feeds = dict(np.load(FOLDER / "sk_zipmap_cut.npz"))
    assert deployed(result, feeds, "ORT_ENABLE_ALL")[1].ndim == 2


def test_the_opset_rises_only_for_a_gain():
    model = parse("g (float[N,3,4] x) => (y) { y = Softmax<axis=1>(x) }", 11)
    after = graphopt.optimize(model, target="ort-cpu").report.after
    assert (after.opset, after.nodes) == (11, 1)
