import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphopt import cli
from graphopt.testing import normal, operators, parse

ROOT = Path(__file__).parents[2]
TEXT = "g (float[N,32] x) => (float[N,32] y) { a = Identity(x)  b = MatMul(a, w)  y = Relu(b) }"
ENTRY = '[[models]]\nmodel = "a.onnx"\noutput = "dist/a.onnx"\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(TEXT, w=normal(32, 32)), "a.onnx")


@pytest.fixture
def build(capsys):
    def run(config=None, *flags):
        if config is not None:
            Path("graphopt.toml").write_text(config)
        code = cli.run(["build", *flags])
        return code, "".join(capsys.readouterr())

    return run


def files():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("passing", "failing", "reason"),
    [
        ('max-size = "5kB"', 'max-size = "4kB"', "over 4,000"),
        ("max-nodes = 2", "max-nodes = 1", "it has 2 nodes, over 1"),
        ("max-opset = 17", "max_opset = 16", "its opset is 17"),
        ('forbidden-operators = ["Identity"]', 'forbidden-operators = ["Mat*"]', "it has MatMul"),
        ('allowed-operators = ["MatMul", "Relu"]', 'allowed-operators = ["MatMul"]', "has Relu"),
    ],
)
def test_gates(build, passing, failing, reason):
    other = '[[models]]\nmodel = "a.onnx"\noutput = "dist/b.onnx"\n'
    code, text = build(f"{other}gates.{failing}\n{ENTRY}gates.{passing}")
    assert code == 1
    assert reason in text
    assert sorted(path.name for path in Path("dist").iterdir()) == ["a.onnx", "a.onnx.stamp"]
    assert operators(onnx.load("dist/a.onnx")) == {"MatMul": 1, "Relu": 1}


def test_the_gate_for_unchecked_models(build):
    assert build(f"{ENTRY}gates.nothing-unchecked = true")[0] == 0
    header = '<ir_version: 8, opset_import: ["": 17, "acme": 1]>'
    onnx.save(parse(header + "g (float[4] x) => (float[4] y) { y = acme.Op(x) }"), "a.onnx")
    code, text = build()
    assert code == 1
    assert "gate nothing-unchecked: the whole model was not checked" in text


def test_the_gate_for_accuracy(build):
    assert build(f"{ENTRY}dim.N = 2\ngates.min-sqnr = 100")[0] == 0
    lossy = f'{ENTRY}int8 = "weights"\n'
    onnx.save(parse(TEXT.replace("32", "128"), w=normal(128, 128)), "a.onnx")
    assert build(f"{lossy}gates.min-sqnr = 20")[0] == 0
    code, text = build(f"{lossy}gates.min-sqnr = 100")
    assert code == 1
    assert "dB, under 100" in text


def test_the_gate_for_speed_refuses_what_no_model_reaches(build):
    code, text = build(f"{ENTRY}gates.min-speedup = 1e6")
    assert code == 1
    assert "under 1e+06x" in text


def test_a_failed_gate_keeps_the_earlier_output_and_is_in_the_report(build):
    build(ENTRY)
    earlier = Path("dist/a.onnx").read_bytes()
    assert build(f'{ENTRY}passes = []\nreport = "a.md"\ngates.max-nodes = 2')[0] == 1
    assert Path("dist/a.onnx").read_bytes() == earlier
    assert "gate max-nodes" in Path("a.md").read_text()
    assert build(None, "--check")[0] == 1


PLUGIN = "import graphopt\n@graphopt.hookimpl\ndef graphopt_passes():\n    return []\n"
CHANGES = {
    "the model changed": lambda: onnx.save(parse(TEXT, w=normal(32, 32, seed=1)), "a.onnx"),
    "the input or plugin files changed": lambda: np.savez("x.npz", x=normal(3, 32)),
    "plugin files changed": lambda: Path("mine.py").write_text(PLUGIN + "# newer"),
    "the options or gates changed": lambda: Path("graphopt.toml").write_text(ENTRY + "seed = 1"),
    "the output changed": lambda: shutil.copy("a.onnx", "dist/a.onnx"),
    "the output is missing": lambda: Path("dist/a.onnx").unlink(),
    "missing or damaged": lambda: Path("dist/a.onnx.stamp").write_text("[1"),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_what_makes_an_output_stale(build, reason):
    np.savez("x.npz", x=normal(2, 32))
    Path("mine.py").write_text(PLUGIN)
    assert "built" in build(f'{ENTRY}inputs = "x.npz"\nplugins = ["mine.py"]')[1]
    os.utime("a.onnx")
    untouched = files()
    assert build(None, "--check")[0] == 0
    assert "up to date" in build()[1]
    assert files() == untouched

    CHANGES[reason]()
    untouched = files()
    code, text = build(None, "--check")
    assert (code, files()) == (1, untouched)
    assert reason in text
    assert "built" in build()[1]


def test_external_weights_and_plugin_versions_count(build, tmp_path, monkeypatch):
    onnx.save(onnx.load("a.onnx"), "a.onnx", save_as_external_data=True, location="a.bin")
    build(ENTRY)
    Path("a.bin").write_bytes(normal(32, 32, seed=1).tobytes())
    assert "the model changed" in build(None, "--check")[1]
    build()
    (info := tmp_path / "site" / "acme-2.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 2\n")
    (info / "entry_points.txt").write_text("[graphopt]\nacme = acme_versioned\n")
    (info.parent / "acme_versioned.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(info.parent)
    assert "the versions changed" in build(None, "--check")[1]


def test_pyproject_is_found_from_a_subfolder_and_shares_its_keys(build, monkeypatch):
    Path("pyproject.toml").write_text(
        "[tool.graphopt]\npasses = []\n" + ENTRY.replace("[[", "[[tool.graphopt.")
    )
    Path("src").mkdir()
    monkeypatch.chdir("src")
    code, text = build(None, "--json", "--quiet")
    [entry] = json.loads(text)["models"]
    assert (code, entry["status"], entry["report"]["passes"]) == (0, "built", [])
    assert Path("../dist/a.onnx").is_file()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ENTRY + 'traget = "ort-cpu"', "did you mean 'target'"),
        (ENTRY + "gates.max-node = 3", "did you mean 'max-nodes'"),
        (ENTRY + "max-nodes = 3", "write gates.max-nodes"),
        (ENTRY.replace("models", "modles"), "did you mean 'models'"),
        (ENTRY + 'skip = ["cleanup"]', "did you mean 'clean-up'"),
        (ENTRY + 'opset = "high"', "`opset` takes a whole number"),
        (ENTRY + 'gates.max-size = "big"', "cannot read the size"),
        (ENTRY + "gates.max-nodes = true", "takes a whole number"),
        (ENTRY + ENTRY, "written twice"),
        (ENTRY.replace("dist/", ""), "both read and written"),
        ('[[models]]\nmodel = "a.onnx"', "has no `output`"),
        ("", "lists no models"),
        ("[[models", "not valid TOML"),
    ],
)
def test_a_wrong_configuration_is_one_line_and_builds_nothing(build, config, message):
    code, text = build(config)
    assert (code, text.count("\n")) == (2, 1)
    assert message in text
    assert not Path("dist").exists()


def test_a_missing_model_does_not_stop_the_others(build):
    code, text = build(ENTRY.replace("a.onnx", "absent.onnx") + ENTRY)
    assert code == 2
    assert "absent.onnx" in text
    assert Path("dist/a.onnx").is_file()


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine without CUDA")
def test_a_named_provider_that_cannot_run_fails(build):
    assert build(f'provider = "cuda"\n{ENTRY}')[0] == 3
    assert not Path("dist").exists()


def test_the_example_configuration_builds(build):
    Path("models").mkdir()
    shutil.copy("a.onnx", "models/classifier.onnx")
    assert build((ROOT / "examples/pipeline/graphopt.toml").read_text())[0] == 0
    assert {path.suffix for path in Path("dist").iterdir()} == {".onnx", ".stamp", ".md", ".html"}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_hook_passes_a_good_model_and_blocks_a_bad_one(tmp_path):
    """Under pre-commit itself, with this environment in place of one that it would download."""
    yaml = pytest.importorskip("yaml")
    pytest.importorskip("pre_commit")
    hook = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())[0]
    hook["entry"] = f"'{Path(sys.executable).as_posix()}' -m {hook['entry']}"
    config = {"repos": [{"repo": "local", "hooks": [hook | {"language": "system"}]}]}
    Path(".pre-commit-config.yaml").write_text(yaml.safe_dump(config))
    environment = {key: text for key, text in os.environ.items() if not key.startswith("GIT_")}
    environment["PRE_COMMIT_HOME"] = str(tmp_path / "cache")
    subprocess.run(["git", "init", "-q"], check=True, env=environment)

    def run_hook(limit):
        Path("graphopt.toml").write_text(f"{ENTRY}gates.max-nodes = {limit}")
        command = [sys.executable, "-m", "pre_commit", "run", "--all-files"]
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    assert run_hook(2).returncode == 0
    blocked = run_hook(1)
    assert blocked.returncode == 1
    assert "gate max-nodes" in blocked.stdout
