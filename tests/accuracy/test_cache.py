"""What lossy runs keep for later ones."""

import logging
from io import BufferedReader

import onnx
import pytest

import graphopt
from graphopt.files.cache import Cache
from tests.support import normal, parse

FORMS = {
    "int8": {"int8": "auto", "target": "ort-cpu", "min_sqnr": 40},
    "int4": {"int4": True, "target": "ort-cpu", "min_sqnr": 27},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_CACHE", str(tmp_path))
    monkeypatch.setenv("GRAPHOPT_CACHE_SIZE", "100MB")
    return tmp_path / "fitted"


def network(seed=0):
    return parse(
        """g (float[N,64] x) => (float[N,64] y) {
            a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) d = Relu(c) y = MatMul(d, w) }""",
        **{name: normal(64, 64, seed=seed + at) / 8 for at, name in enumerate("uvw")},
    )


def samples(first=0):
    return [{"x": normal(32, 64, seed=first + at)} for at in range(12)]


@pytest.fixture
def optimize(caplog):
    """The bytes and the accuracy of a result, and whether the run observed the layers."""

    def run(form, model=None, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "graphopt"):
            result = graphopt.optimize(
                model or network(), **{"calibration": samples()} | FORMS[form] | options
            )
        written = result.model.SerializeToString(), result.report.accuracy
        return written, "observing the layers" in caplog.messages

    return run


@pytest.mark.parametrize("form", FORMS)
def test_another_budget_resumes_and_writes_what_it_would_without(form, optimize, monkeypatch):
    first, has_observed = optimize(form, min_sqnr=12)
    assert has_observed and optimize(form, min_sqnr=12) == (first, False)
    second, has_observed = optimize(form)
    assert second[0] != first[0] and not has_observed
    monkeypatch.setenv("GRAPHOPT_CACHE_SIZE", "0")
    assert optimize(form) == (second, True)


@pytest.mark.parametrize("form", FORMS)
def test_nothing_is_taken_over_from_other_weights_samples_or_options(form, optimize, monkeypatch):
    other = {"reduce_range": True, "min_sqnr": 30} if form == "int8" else {"target": "tensorrt"}
    changes = [{"model": network(seed=1)}, {"calibration": samples(first=1)}, other]
    optimize(form)
    found = [optimize(form, **change)[0] for change in changes]
    monkeypatch.setenv("GRAPHOPT_CACHE_SIZE", "0")
    assert found == [optimize(form, **change)[0] for change in changes]


def test_the_exact_result_is_checked_once_for_all_budgets_and_only_for_them(optimize, caplog):
    def has_compared():
        return "comparing as deployed" in caplog.messages

    optimize("int8", min_sqnr=12)
    assert has_compared()
    optimize("int8")
    assert not has_compared() and "measuring the result" in caplog.messages
    for change in (
        {"seed": 1},
        {"inputs": samples(50)[0]},
        {"plugins": [graphopt.Pass("idle", [])]},
    ):
        optimize("int8", **change)
        assert has_compared()
    for _ in range(2):
        optimize("int8", int8=None, min_sqnr=None, calibration=None, inputs=samples()[0])
        assert has_compared()


@pytest.mark.parametrize("external", [False, True])
def test_other_weights_at_the_same_path_are_another_model(
    external, optimize, tmp_path, monkeypatch
):
    path, found = tmp_path / "model.onnx", []
    for seed in range(2):
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(network(seed), path, save_as_external_data=external, location="weights")
        found.append(optimize("int4", model=path)[0])
    monkeypatch.setenv("GRAPHOPT_CACHE_SIZE", "0")
    assert found[0] != found[1] == optimize("int4", model=path)[0]


def test_damaged_entries_are_ignored(optimize, folder):
    first, _ = optimize("int8")
    entries = sorted(folder.iterdir())
    contents = [entry.read_bytes() for entry in entries]
    for at, (entry, content) in enumerate(zip(entries, contents, strict=True)):
        flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
        entry.write_bytes([flipped, content[: len(content) // 2], b"", contents[at - 1]][at % 4])
    assert optimize("int8") == (first, True)
    assert optimize("int8") == (first, False)


def test_a_folder_that_cannot_be_written_only_costs_time(optimize, folder):
    folder.write_text("in the way")
    first, _ = optimize("int4")
    assert optimize("int4") == (first, True) and folder.read_text() == "in the way"


def test_it_stays_within_its_size_and_keeps_what_is_used(folder, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_CACHE_SIZE", "1MB")
    keys, content = [bytes([at]) * 32 for at in range(30)], bytes(100_000)
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    for key in keys:
        Cache().put(key, [memoryview(content)])
        assert Cache().get(keys[0], BufferedReader.read) == content
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 1_000_000
    Cache().put(bytes([99]) * 32, [memoryview(bytes(2_000_000))])
    assert [Cache().get(key, BufferedReader.read) for key in (keys[1], keys[-1])] == [None, content]
    assert (folder / "notes.txt").exists()


def test_a_size_that_cannot_be_read_is_named(monkeypatch):
    monkeypatch.setenv("GRAPHOPT_CACHE_SIZE", "plenty")
    with pytest.raises(graphopt.InputError, match="GRAPHOPT_CACHE_SIZE is 'plenty'"):
        graphopt.optimize(network())
