import numpy as np
import onnx
import pytest

import graphopt
from graphopt import cli
from tests.support import normal, operators, parse


def scaled(a=1.0, b=1.0, shift=0.0):
    return parse(
        """g (float[N,8] x) => (float[N,8] logits, float[N,8] extra) {
            m = Mul(x, a) logits = Add(m, shift) extra = Mul(x, b) }""",
        **{name: np.float32(n) for name, n in (("a", a), ("b", b), ("shift", shift))},
    )


FEEDS = {"x": normal(16, 8)}


@pytest.mark.parametrize(
    ("budget", "holds"),
    [
        ({"min_sqnr": 30}, False),
        ({"min_sqnr": {"*": 39, "ex*": 19}}, True),
        ({"min_sqnr": {"ex*": 19, "*": 41}}, False),
        ({"min_sqnr": {"extra": 19, "e*": 50}}, True),
    ],
)
def test_each_output_has_its_own_limit(budget, holds):
    assert bool(graphopt.verify(scaled(), scaled(1.01, 1.1), inputs=FEEDS, **budget)) == holds


def test_divergence_is_that_of_the_softmax():
    def log_softmax(x):
        return x - np.log(np.exp(x).sum(1, keepdims=True))

    p, q = log_softmax(FEEDS["x"]), log_softmax(FEEDS["x"] * 1.5)
    expected = (np.exp(p) * (p - q)).sum(1).mean()
    for factor, holds in ((1.01, True), (0.99, False)):
        limit = {"logits": expected * factor}
        found = graphopt.verify(scaled(), scaled(1.5, shift=9), inputs=FEEDS, max_kl=limit)
        assert bool(found) == holds
        assert found.accuracy.outputs[0].kl == pytest.approx(expected, rel=1e-4)


_METRIC = """
def worst(expected, actual):
    return abs(expected["logits"] - actual["logits"]).max()

def broken(expected, actual):
    return expected["missing"]
"""


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--metric m.py:worst --max-metric 0.6", 0, ""),
        ("--metric m.py:worst --max-metric 0.4", 1, "the metric is 0.5"),
        ("--metric m.py:broken --max-metric 1", 2, "the metric raised KeyError"),
        ("--metric m.py:wurst --max-metric 1", 2, "worst"),
        ("--metric m.py:worst", 2, "--max-metric"),
        ("--max-kl logits=0.01 --min-sqnr extra=90", 0, ""),
        ("--max-kl logit=0.01", 2, "logits"),
        ("--min-agreement logits=1 --min-sqnr extra=90", 0, ""),
        ("--min-agreement 99", 2, "give 0 to 1"),
        ("--max-kl 0", 2, "no budget"),
        ("--min-sqnr 30,5", 2, "cannot read --min-sqnr"),
    ],
)
def test_budgets_as_flags(flags, code, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(_METRIC)
    onnx.save(scaled(), "a.onnx")
    onnx.save(scaled(shift=0.5), "b.onnx")
    assert cli.run(["verify", "a.onnx", "b.onnx", *flags.split()]) == code
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gate", "code"),
    [
        ("max-kl = {y = 0.5}", 0),
        ("max-kl = 1e-9", 1),
        ("min-sqnr = {y = 70}", 1),
        ("min-agreement = {y = 0.2}", 0),
        ("max-metric = 0", 1),
    ],
)
def test_budgets_as_config_keys_and_gates(gate, code, tmp_path):
    model = parse("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=normal(64, 64) / 8)
    onnx.save(model, tmp_path / "a.onnx")
    (tmp_path / "m.py").write_text(_METRIC.replace("logits", "y"))
    (config := tmp_path / "graphopt.toml").write_text(
        f"""int4 = true
        max-kl = {{y = 0.1}}
        metric = "m.py:worst"
        max-metric = 100
        gates.{gate}
        models = [{{model = "a.onnx", output = "b.onnx"}}]"""
    )
    assert cli.run(["build", "--config", str(config)]) == code


def decoder(first=1.0, second=1.0):
    """Only the first half of a cache's features reaches later logits."""
    return parse(
        """g (int64[B,T] ids, int64[B,U] mask, float[B,P,8] past)
            => (float[B,T,16] logits, float[B,U,8] present) {
            e = Gather(table, ids) k = Mul(e, gain) present = Concat <axis = 1> (past, k)
            all = Concat <axis = 1> (past, e) f = Cast <to = 1> (mask) m = Unsqueeze(f, last)
            kept = Mul(all, m) s = ReduceSum(kept, one) h = Add(e, s) logits = MatMul(h, head)
        }""",
        table=normal(16, 8),
        gain=np.float32([first] * 4 + [second] * 4),
        head=normal(8, 16) * np.float32([[1]] * 4 + [[0]] * 4),
        last=np.array([2]),
        one=np.array([1]),
    )


def test_caches_are_judged_by_later_logits_in_one_row():
    prompt = {"ids": [[3, 1, 4]], "mask": [[1, 1, 1]], "past": np.zeros((1, 0, 8), np.float32)}
    harmless = graphopt.verify(decoder(), decoder(second=2), inputs=prompt, min_sqnr=30)
    assert [row.name for row in harmless.accuracy.outputs] == ["logits", "1 cache, by later logits"]
    assert harmless
    assert (
        "by later logits"
        in graphopt.verify(decoder(), decoder(2), inputs=prompt, min_sqnr=30).reason
    )
    assert not graphopt.verify(
        decoder(), decoder(second=2), inputs=prompt, min_sqnr={"present": 30}
    )


@graphopt.rule(graphopt.op.Tanh("x"))
def clip_for_tanh(rw, x):
    return rw.op.Clip(x, -1.0, 1.0)


def softsign_for_tanh(model):
    for node in model.graph.node:
        node.op_type = "Softsign" if node.op_type == "Tanh" else node.op_type
    return model


@pytest.mark.parametrize(
    "lossy",
    [
        graphopt.Pass("cheap", [clip_for_tanh], lossy=True),
        graphopt.model_pass("cheap", softsign_for_tanh, lossy=True),
    ],
)
def test_a_plugins_lossy_proposals_go_through_the_search(lossy):
    model = parse(
        """g (float[N,8] x) => (float[N,8] y) {
            q = Mul(x, tiny) a = Tanh(q) b = Tanh(x) c = Div(a, tiny) y = Add(b, c) }""",
        tiny=np.float32(1e-3),
    )
    options = {"plugins": [lossy], "passes": ["cheap"], "inputs": FEEDS, "strict": True}
    for budget, left in ((45, 1), (10, 0)):
        result = graphopt.optimize(model, min_sqnr=budget, **options)
        assert operators(result.model)["Tanh"] == left
        assert graphopt.verify(model, result.model, inputs=FEEDS, min_sqnr=budget)
    with pytest.raises(graphopt.InputError, match="needs a budget"):
        graphopt.optimize(model, **options)
