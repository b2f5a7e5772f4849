"""What CUDA's kernels gave on an H100, against what stands for them in checks on a CPU.

recorded.npz holds NAME/model as text, NAME/in/INPUT, and NAME/out/INDEX or NAME/error. It was made
with ONNX Runtime 1.32, CUDA 13 and cuDNN 9, with TF32 off.
"""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphopt_passes.targets.definitions.cuda import CUDA_DEFINITIONS

import graphopt
from graphopt.check.claim import Side
from graphopt.check.execute import programs
from graphopt.check.execute.context import Context
from graphopt.graph.shapes import Shapes
from graphopt.ort.session import Backend, Session
from tests.passes.fuse.formulas import BOOL, FLOAT, HALF, given, model, op
from tests.passes.fuse.test_attention import LOWEST, attend, product
from tests.support import normal, operators, parse, random_feeds, run

RECORDED = np.load(Path(__file__).with_name("recorded.npz"))
NAMES = sorted({key.partition("/")[0] for key in RECORDED})
# Where the GPU and the CPU part ways. The rules keep clear of each, but for an empty batch, which
# the report names, and a float16 row of minus infinity, where the GPU has zeros for NaN.
APART = (
    r"attention_empty_rows_min|multi_head_empty_rows_inf\.float16|long_mean\.float16"
    r"|attention_(broadcast_mask|empty_batch)|group_norm_(odd|empty)"
)
# Operators and inputs that no rule writes.
UNWRITTEN = r"bias_add|fused_conv|grouped_step|packed_attention|.*padding"


def recorded(name, part):
    prefix = f"{name}/{part}/"
    return {key.removeprefix(prefix): RECORDED[key] for key in RECORDED if key.startswith(prefix)}


def as_checked(name):
    loaded = ir.from_proto(onnx.parser.parse_model(str(RECORDED[f"{name}/model"])))
    context = Context("cpu", 0, CUDA_DEFINITIONS)
    program = programs.plain(Side.whole(loaded, Shapes(loaded)), context)
    return Session(program, Backend()).run(program.named(recorded(name, "in")))


@pytest.mark.parametrize("name", [n for n in NAMES if not re.match(f"{APART}|{UNWRITTEN}", n)])
def test_the_card_gave_what_the_checks_compute(name):
    tolerance = 4e-3 if name.endswith("16") else 2e-5
    if (
        "mean100" in name
    ):  # E[x^2] - mean^2 cancels, and float16 rounds the sum at the mean's scale.
        tolerance = 3e-2 if name.endswith("16") else 3e-3
    for expected, actual in zip(recorded(name, "out").values(), as_checked(name), strict=True):
        scale = np.abs(np.nan_to_num(expected.astype(np.float64))).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("fill", [LOWEST, -1e31])
@pytest.mark.parametrize("is_computed", [False, True])
def test_a_wholly_masked_row_stays_above_what_the_card_takes_for_hidden(fill, is_computed):
    """The bound of -1e30 is that of core/providers/cuda/llm/attention_mask_impl.cu."""
    assert not recorded("attention_empty_rows_min.float32", "out")["0"][1, 0].any()
    keep = given("keep", "B", 1, "S", "T", dtype=BOOL)
    mask = (1.0 - keep.to(FLOAT)) * fill if is_computed else op.Where(keep, 0.0, fill)
    before = model(attend(product() + mask))
    after = graphopt.optimize(before, strict=True).model
    [attention] = [node for node in after.graph.node if node.op_type == "Attention"]
    after.graph.output.add(name=attention.input[3])
    feeds = random_feeds(before)
    assert -1e30 < run(after, feeds | {"keep": feeds["keep"] & False})[-1].max() < -1e28


def test_a_float16_pool_does_not_become_a_float16_mean():
    assert np.isinf(recorded("long_mean.float16", "out")["0"]).all()
    assert (recorded("long_pool.float16", "out")["0"] == 100).all()
    before = parse(
        """g (float16[N,4,48,48] x) => (float16[N,4,1,1] y) {
            c = Conv(x, w) p = GlobalAveragePool(c) y = Conv(p, w) }""",
        w=normal(4, 4, 1, 1, dtype=np.float16),
    )
    after = ir.from_proto(graphopt.optimize(before, target="ort-cuda", provider="cpu").model)
    means = [node for node in after.graph if node.op_type == "ReduceMean"]
    assert means and all(Shapes(after).dtype(node.inputs[0]) != HALF for node in means)


def test_a_mask_is_spelled_out_over_queries_and_keys():
    assert "attention_broadcast_mask.float32/error" in RECORDED
    before = model(attend(product() + given("bias", "B", 1, 1, "T")))
    for target in ("portable", "ort-cuda"):
        assert "Expand" in operators(graphopt.optimize(before, target=target, provider="cpu").model)
