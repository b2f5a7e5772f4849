"""The passes do not wait for their checks, and the result is as if they had."""

import os
import time

import numpy as np
import psutil
import pytest

import graphopt
from graphopt import Pass, op, rule
from graphopt.check.execute.context import Context
from graphopt.files.load import load
from graphopt.ort.arrays import fetch, store
from graphopt.ort.background import Background
from graphopt.ort.threads import CORES, side_by_side
from graphopt.ort.worker import WORKER
from graphopt.plugins.registry import Registry
from tests.support import assert_same_outputs, operators, parse, random_feeds

CHAIN = """g (float[N,4] x) => (float[N,4] y) {
    a = Add(x, x) b = Tanh(a) c = Sub(b, b) d = Add(c, x) e = Add(d, d) y = Sin(e) }"""


@rule(op.Add("x", "x"))
def doubling(rw, x):
    return rw.op.Mul(x, 2)


@rule(op.Tanh("x"))
def wrong_gate(rw, x):
    return rw.op.Sigmoid(x)


@rule(op.Sub("x", "x"))
def zeroing(rw, x):
    return rw.op.Mul(x, 0)


@rule(op.Sigmoid("x"))
def failing_on_the_wrong_gate(rw, x):
    raise RuntimeError("this node is in no verified model")


def outcome(rules, folder):
    mine = Pass("mine", rules)
    result = graphopt.optimize(parse(CHAIN), plugins=[mine], passes=["mine"], reproducers=folder)
    records = [(r.rule, r.verdict, r.probes, bool(r.reproducer)) for r in result.report.rewrites]
    return result.model, records, result.report.problems


@pytest.mark.parametrize(
    "rules",
    [
        [doubling, zeroing],
        [doubling, wrong_gate, zeroing],
        [doubling, wrong_gate, failing_on_the_wrong_gate, zeroing],
    ],
    ids=["right", "wrong", "built on the wrong one"],
)
def test_trusted_rules_give_what_they_give_one_check_at_a_time(rules, tmp_path, monkeypatch):
    in_turn = outcome(rules, tmp_path / "in turn")
    monkeypatch.setattr(Registry, "is_builtin", lambda *_: True)

    model, records, problems = ahead = outcome(rules, tmp_path / "ahead")

    assert ahead == in_turn
    assert not problems and all(probes > 0 for _, _, probes, _ in records)
    assert (wrong_gate in rules) == any(verdict == "rejected" for _, verdict, _, _ in records)
    assert "Tanh" in operators(model) and "Sub" not in operators(model)
    assert_same_outputs(parse(CHAIN), model, random_feeds(model))


def test_leaving_the_background_ends_its_jobs_and_no_others():
    with pytest.raises(KeyboardInterrupt), Background() as background:
        jobs = [background.submit(lambda: WORKER.call(600, time.sleep, 600)) for _ in range(5)]
        while not jobs[0].running():
            time.sleep(0.01)
        raise KeyboardInterrupt

    assert all(job.cancelled() or job.exception(timeout=0) for job in jobs)
    assert WORKER.call(60, os.getppid) == os.getpid()


def test_arrays_that_threads_store_at_once_come_back_whole(tmp_path):
    arrays = [np.full(50_001, number, np.int16) for number in range(200)]

    stored = side_by_side(lambda array: store(array, tmp_path / "arrays"), arrays, concurrency=4)

    assert all(np.array_equal(fetch(s), array) for s, array in zip(stored, arrays, strict=True))


@pytest.mark.skipif(CORES < 2, reason="one core has no spare worker")
def test_a_long_model_has_a_spare_worker_for_the_passes_and_no_longer():
    chain = " ".join(f"x{at + 1} = Sin(x{at})" for at in range(200))
    graph = load(parse(f"g (float[N] x0) => (float[N] x200) {{ {chain} }}")).graph
    context = Context("cpu", 0)
    with Background() as background, context.with_spare_worker(graph):
        usual = context.call(os.getpid)
        checking = background.start(lambda: context.call(time.sleep, 30))
        spare = context.call(os.getpid)
        assert spare != usual and not checking.done()
    assert not psutil.pid_exists(spare)
