import json
import socket
import sys

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image

from graphopt import InputError, Options
from graphopt.files.load import load
from graphopt.files.pictures import PICTURE_FORM, PictureForm
from graphopt.files.samples import read_samples
from graphopt.files.texts import read_texts
from tests import hub_models as hub
from tests.support import parse

TEXTS = [("How far, then?",), ("Café; au lait now",)]
PAIRS = [("who is it", "It is me, Ann."), ("and why", 'She said "no" again')]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.TXT", "\ufeffHow far, then?\r\n\r\n  \rCafé; au lait now", TEXTS),
        ("a.csv", "Text\nHow far, then?\nCafé; au lait now\n", TEXTS),
        ("a.csv", 'id,Sentence,label\n1,"How far, then?",good\n2,Café; au lait now,bad', TEXTS),
        ("a.csv", '1,"How far, then?",good\n2,Café; au lait now,bad', TEXTS),
        ("a.csv", 'Nr;Satz\n1;How far, then?\n;\n2;"Café; au lait now"', TEXTS),
        ("a.csv", 'Export\n\nPassage ; QUERY;score\nIt is me, Ann.;who is it;0,5\n'
            '"She said ""no"" again";and why;1', PAIRS),
        ("a.tsv", 'sentence1\tsentence2\nwho is it\tIt is me, Ann.\n'
            'and why\tShe said "no" again', PAIRS),
        ("a.jsonl", '\ufeff{"Text": "How far, then?", "id": "a1"}\r\n\r\n'
            '{"text": "Caf\\u00e9; au lait now"}', TEXTS),
        ("a.jsonl", '"How far, then?"\n"Café; au lait now"', TEXTS),
        ("a.jsonl", "\n".join(map(json.dumps, PAIRS)), PAIRS),
    ],
)  # fmt: skip
def test_texts_as_people_save_them(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read_texts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,english,german\n1,it is me,ich bin es", "choices are: english, german\\."),
        ("a.csv", "query,passage,answer\na,b,c", "choices are: query, passage, answer"),
        ("a.csv", "query,body\nwho,it is me again", "choices are: query, body"),
        ("a.csv", "query,passage\nwho,me, Ann\na,b", "more than 2 columns"),
        ("a.csv", 'text,id\n"open,1\nb,2', "line 3 is not CSV"),
        ("a.csv", "text\n", "holds no text"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2 is not JSON"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_texts(tmp_path / name)


@pytest.fixture
def pairs(tmp_path):
    (path := tmp_path / "pairs.csv").write_text("a,b\nw3,w4 w5\nw6 w7,w8 w9 w10\nw11,w12")
    return path


def reranker(folder, ids="B,T", **configurations):
    hub.write_folder(folder, {"onnx/model.onnx": hub.reranker(ids)}, **configurations)
    return load(folder / "onnx/model.onnx")


def test_pairs_are_tokenized_and_padded(pairs, tmp_path):
    options = Options(text_columns="B,a", batch_size=2)
    first, last = read_samples(pairs, reranker(tmp_path), options=options)
    assert first["input_ids"].tolist() == [[4, 5, 2, 3, 0, 0], [8, 9, 10, 2, 6, 7]]
    assert first["attention_mask"].tolist() == [[1, 1, 1, 1, 0, 0], [1] * 6]
    assert first["token_type_ids"].tolist() == [[0, 0, 0, 1, 0, 0], [0, 0, 0, 0, 1, 1]]
    assert last["input_ids"].tolist() == [[12, 2, 11]]
    fixed = read_samples(pairs, reranker(tmp_path, "2,5"), options=Options(text_columns="a"))
    assert fixed[1]["input_ids"].tolist() == [[11, 0, 0, 0, 0], [3, 0, 0, 0, 0]]


def test_a_text_encoder_finds_its_tokenizer_and_opens_no_connection(pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it went online"))
    (tmp_path / "tokenizer_2").mkdir()
    hub.write_folder(tmp_path / "tokenizer_2", {"../text_encoder_2/model.onnx": hub.encoder()})
    model = load(tmp_path / "text_encoder_2/model.onnx")
    [sample, *_] = read_samples(pairs, model, options=Options(text_columns="b"))
    assert sample["input_ids"].tolist() == [[4, 5]]


def test_code_in_the_folder_is_never_run(pairs, tmp_path):
    custom = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    model = reranker(tmp_path, tokenizer_config=custom)
    with pytest.raises(InputError, match="never run"):
        read_samples(pairs, model, options=Options(text_columns="a"))
    assert not (tmp_path / "ran").exists()


def test_without_the_extra_the_message_names_it(pairs, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install 'graphopt\[huggingface\]'"):
        read_samples(pairs, reranker(tmp_path), options=Options(text_columns="a"))


def beside_processor(folder, port, **config):
    model = parse(f"g ({port}) => (float[?] y) {{ y = Relu({port.split()[-1]}) }}")
    onnx.save(model, folder / "model.onnx")
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return load(folder / "model.onnx")


def tone(rate):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate // 4) / rate)


def test_recordings_of_any_rate_and_channels(tmp_path):
    config = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "do_normalize": False}
    model = beside_processor(tmp_path, "float[B,T] input_values", **config)
    (speech := tmp_path / "speech").mkdir()
    soundfile.write(speech / "1.WAV", tone(8000), 8000, "PCM_16")
    soundfile.write(speech / "2.flac", np.c_[2 * tone(44100), 0 * tone(44100)], 44100, "PCM_24")
    (speech / "transcripts.txt").write_text("a tone")
    (speech / "3.wav").write_bytes(b"RIFF")
    samples = read_samples(speech, model)
    for sample in samples[:2]:
        np.testing.assert_allclose(
            sample["input_values"][0, 99:-99], tone(16000)[99:-99], atol=2e-3
        )
    with pytest.raises(InputError, match=r"3\.wav: the recording is damaged"):
        samples[2]


@pytest.mark.parametrize(
    "config",
    [
        {"image_processor_type": "DetrImageProcessor",
            "size": {"shortest_edge": 20, "longest_edge": 50}},
        {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 18, "crop_size": 16},
    ],
)  # fmt: skip
def test_pictures_are_what_the_processor_gives(config, tmp_path):
    from transformers import AutoImageProcessor

    model = beside_processor(tmp_path, "float[B,3,H,W] pixel_values", **config)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 47, 3), np.uint8))
    picture.save(path := tmp_path / "a.png")
    expected = AutoImageProcessor.from_pretrained(tmp_path)(picture, return_tensors="np")
    lone = load(onnx.load(tmp_path / "model.onnx"))
    stated = Options(image_config=tmp_path / "preprocessor_config.json")
    lone.graph.inputs[0].meta[PICTURE_FORM] = PictureForm.of(stated)
    for [sample] in (read_samples(path, model), read_samples(path, lone)):
        np.testing.assert_array_equal(sample["pixel_values"], expected["pixel_values"])
