"""Models that amplify their own rounding until it shows."""

import logging

import numpy as np

import graphopt
from graphopt.check.claim import Side
from graphopt.check.compare.tolerance import Judge
from graphopt.check.inputs.boundaries import domains_of
from graphopt.check.inputs.probes import Probe
from graphopt.files.load import load
from graphopt.graph.shapes import Shapes
from tests.support import normal, parse


def judged(actual, perturbed, expected):
    judge = Judge([expected], [actual], 1.0, False)
    judge.widen([perturbed])
    return judge


def test_a_few_outliers_tell_nothing_where_rounding_shows_everywhere():
    exact = normal(4096)
    actual = exact + normal(4096, seed=1) / 4
    actual[7] += 30
    judge = judged(actual, exact + normal(4096, seed=2) / 4, exact)
    assert judge.is_chaotic and judge.is_inconclusive and not judge.agrees


def test_chaos_excuses_no_more_than_it_explains():
    exact, noise = normal(4096), normal(4096, seed=1)
    is_unstable = np.arange(4096) < 2048
    wrong_where_stable = exact + np.where(is_unstable, noise / 4, 5).astype(np.float32)
    assert not judged(wrong_where_stable, exact + is_unstable * noise / 4, exact).is_chaotic
    lone = exact + (np.arange(4096) == 7).astype(np.float32) * 30
    assert not judged(lone, exact + noise / 4, exact).is_chaotic
    not_a_number = np.where(np.arange(4096) == 7, np.nan, exact + noise / 4).astype(np.float32)
    assert not judged(not_a_number, exact + noise / 4, exact).is_chaotic


def test_verified_rewrites_of_a_chaotic_model_are_not_bisected(caplog):
    model = parse(
        """g (float[N,4096] x) => (float[N,4096] y) {
            a = Mul(x, p) b = Mul(a, q) c = Tanh(b) phase = Mul(c, fast) y = Tan(phase) }""",
        p=np.float32(0.3),
        q=np.float32(1.7),
        fast=np.float32(3e6),
    )
    with caplog.at_level(logging.INFO, "graphopt"):
        report = graphopt.optimize(model).report
    assert report.after.nodes == 4 and report.model_check.verdict == "unchecked"
    assert "amplifies rounding" in report.model_check.reason
    assert "looking for the cause" not in caplog.text


def test_a_speed_is_not_made_up_near_zero():
    model = parse(
        """g (float[N] x, float[1] speed) => (float[M] y) {
            slow = Div(frames, speed) size = Abs(slow) count = Cast <to = 7> (size)
            z = Identity(x) y = Tile(z, count) }""",
        frames=np.float32([100]),
    )

    domains = domains_of([Side.whole(loaded := load(model), Shapes(loaded))])

    def least(**kind):
        probes = (Probe("signed", {"speed": (1,)}, seed=(0, at), **kind) for at in range(50))
        return min(abs(probe.feeds(domains)["speed"].item()) for probe in probes)

    assert least() >= 1 and least(cautious=False) < 0.2
