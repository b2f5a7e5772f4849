import json

import numpy as np
import pytest

import graphopt
from graphopt import cli
from graphopt.accuracy.generation import divergence_at
from graphopt.accuracy.metrics import divergence
from graphopt.folder import optimizing, sharing
from graphopt.folder.chains import _rules, chains_among
from graphopt.folder.ensemble import Ensemble
from graphopt.folder.members import members_of
from tests import hub_models as hub
from tests.support import normal

SENTENCES = hub.sentences(32)


@pytest.fixture
def texts(tmp_path):
    (path := tmp_path / "sentences.txt").write_text("\n".join(SENTENCES))
    return path


@pytest.fixture
def folder(tmp_path):
    return hub.translator(tmp_path / "model")


def test_the_recorded_steps_are_those_of_greedy_search(folder, texts):
    ensemble = Ensemble.of(folder, graphopt.Options(inputs=texts))
    [workload] = ensemble.judged
    generated = workload.recordings[0].generated
    for sentence, tokens, is_free in zip(SENTENCES, generated.tokens, generated.is_free):  # noqa: B905
        assert tokens[is_free].tolist() == hub.translated(folder, sentence)
    later = ensemble.options(workload.chain.later).inputs
    assert [step[hub.OWN].shape[1] for step in later] == [1, 6, 2]
    np.testing.assert_array_equal(later[1]["input_ids"], generated.tokens[:, 5:6])


def test_the_new_encoder_feeds_the_new_decoder(folder, texts, tmp_path):
    noisy = hub.encoder(w=hub.WEIGHTS["w"] + 0.02 * normal(32, 32, seed=5))
    other = hub.translator(tmp_path / "other", encoder_model=noisy)
    texts.write_text("\n".join(SENTENCES[:12]))
    before = [hub.translated(folder, sentence) for sentence in SENTENCES[:12]]
    after = [hub.translated(other, *pair) for pair in zip(SENTENCES, before, strict=False)]
    agreement = np.mean(np.concatenate(before) == np.concatenate(after))
    evidence = graphopt.verify(folder, other, inputs=texts, min_agreement=0.99)
    assert evidence.verdict == "rejected" and "in generation" in evidence.reason
    [generation] = evidence.generation
    assert generation.agreement == pytest.approx(agreement) and 0.5 < agreement < 0.99
    assert (generation.texts, generation.unchanged) == (12, sum(map(list.__eq__, before, after)))
    changed = generation.changed
    assert hub.ids_of(changed.before) == hub.translated(folder, changed.prompt)
    assert hub.ids_of(changed.after) == hub.translated(other, changed.prompt) != before
    assert graphopt.verify(folder, other, inputs=texts, min_agreement=0.5)


def test_one_budget_holds_for_the_folder(folder, texts, tmp_path, capsys):
    flags = f"--int8 weights --calibration {texts} --min-agreement 0.9 --report {tmp_path}/r.json"
    assert cli.run(f"optimize {folder} -o {tmp_path}/small {flags}".split()) == 0
    summary = capsys.readouterr().out
    assert "agreement on the next token" in summary and len(summary.splitlines()) <= 20
    report = json.loads((tmp_path / "r.json").read_text())
    [generation], [row] = report["generation"], report["accuracy"]["outputs"]
    assert row["min_agreement"] == 0.9 <= row["agreement"] == generation["agreement"]
    assert generation["texts"] == 8 and report["accuracy"]["source"] == "held-out"
    assert 0 < report["models"]["encoder_model.onnx"]["accuracy"]["metric"] <= 0.3
    assert report["after"]["bytes"] < 0.5 * report["before"]["bytes"]


def test_parts_that_pass_alone_and_miss_together_are_not_written(folder, texts, monkeypatch):
    monkeypatch.setattr(sharing.Shares, "for_decoder", lambda self, options, share: lax(options))
    monkeypatch.setattr(sharing.Shares, "for_encoder", lambda self, options, *_: lax(options))
    monkeypatch.setattr(optimizing, "_ATTEMPTS", 1)

    def lax(options):
        return sharing.without_shared_limits(options)

    with pytest.raises(graphopt.CheckError, match=r"in generation, .* short of 70 dB"):
        graphopt.optimize(folder, int8="weights", calibration=texts, min_sqnr=70)


def test_a_lone_decoder_is_padded_on_the_left_and_has_a_default_agreement(tmp_path, texts):
    path = hub.language_model(tmp_path / "model") / "model.onnx"
    alone, padded = (
        Ensemble.of(path, graphopt.Options(inputs=texts, batch_size=size)).judged[0].recordings
        for size in (1, 2)
    )
    for row, recording in enumerate(alone):
        tokens = recording.generated.tokens[0]
        np.testing.assert_array_equal(padded[0].generated.tokens[row, : len(tokens)], tokens)
    report = graphopt.optimize(path, int8="weights", calibration=texts).report
    [row] = report.accuracy.outputs
    assert (row.name, row.min_sqnr, row.min_agreement) == ("logits", 20, 0.9)
    assert report.options["calibration"] == str(texts) and not report.models


def test_bench_times_generation(folder, texts):
    rows = graphopt.bench(folder, folder, inputs=texts, seconds=0).models
    assert [row.is_generation for row in rows] == [False] * 6 + [True] * 2
    assert rows[-1].speedup.ratio > 0 and rows[-1].size == sum(row.size for row in rows[:6:2])


def test_variants_on_the_hub_go_with_their_own_kind(tmp_path):
    variants = {
        "encoder_model_q4": hub.encoder(),
        "decoder_model_q4": hub.decoder(has_past=False),
        "decoder_with_past_model_q4": hub.decoder(has_past=True),
    }
    chains = chains_among(members_of(hub.translator(tmp_path, **variants)))
    assert [[member.path.stem for member in chain.members] for chain in chains] == [
        [name.removesuffix("_q4") for name in variants],
        list(variants),
    ]


def test_whispers_first_tokens_are_forced():
    config = {"decoder_start_token_id": 5, "eos_token_id": 4, "no_timestamps_token_id": 9}
    config |= {"forced_decoder_ids": [[1, None], [2, 7]], "is_multilingual": True}
    rules = _rules(config | {"begin_suppress_tokens": [1]}, has_encoder=True)
    assert rules.forced == {1: 7, 2: 9}
    logits = np.array([[0.0, 2, 1]])
    assert [rules.allowed(logits, step).argmax() for step in (0, 3, 4)] == [1, 2, 1]


def test_the_divergence_for_a_share_of_changed_choices():
    logits = 3 * normal(4000, 16)
    noisy = logits + 0.3 * normal(4000, 16, seed=1)
    total, rows = divergence(logits, noisy)
    changed = np.mean(logits.argmax(1) != noisy.argmax(1))
    assert divergence_at(changed, logits) == pytest.approx(total / rows, rel=0.25)
