"""The example plugin, installed by pip beside graphopt."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from graphopt import cli
from graphopt.testing import operators, parse

EXAMPLE = Path(__file__).parents[2] / "examples" / "graphopt-example"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")
    offline = ["--isolated", "--no-index", "--no-deps", "--no-build-isolation", "--quiet"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site"]
    subprocess.run([*install, source], check=True)
    return folder / "site"


@pytest.fixture(autouse=True)
def installed(site, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    text = "g (float[N,4] x) => (float[N,4] y) <float e = {3}> { y = Pow(x, e) }"
    onnx.save(parse(text), "cube.onnx")


def test_its_pass_is_listed_with_its_package(capsys):
    assert cli.run(["passes", "--json"]) == 0
    listed = {found["name"]: found for found in json.loads(capsys.readouterr().out)["passes"]}
    assert listed["expand-powers"]["origin"] == "graphopt-example 1.0"
    assert listed["expand-powers"]["targets"] == ["no-pow"]


@pytest.mark.parametrize("flags", [["--enable", "expand-powers"], ["--target", "no-pow"]])
def test_its_pass_runs_when_named_and_is_verified(flags, capsys):
    assert cli.run(["optimize", "cube.onnx", "-o", "out.onnx", "--json", *flags]) == 0
    first = json.loads(capsys.readouterr().out)["rewrites"][0]
    assert (first["pass"], first["verdict"]) == ("expand-powers", "verified")
    assert operators(onnx.load("out.onnx")) == {"Mul": 2}


def test_its_pass_does_not_run_unasked(capsys):
    assert cli.run(["optimize", "cube.onnx", "-o", "out.onnx", "--json"]) == 0
    assert "expand-powers" not in json.loads(capsys.readouterr().out)["passes"]


def test_its_gate_holds_back_a_model(capsys):
    config = '[[models]]\nmodel = "cube.onnx"\noutput = "out.onnx"\ngates.documented = true'
    Path("graphopt.toml").write_text(config)
    assert cli.run(["build"]) == 1
    assert "gate documented: the model has no doc string" in capsys.readouterr().err


def test_its_own_tests_pass(site):
    arguments = ["-q", "-p", "no:cacheprovider", "-o", f"pythonpath={site.as_posix()}", "tests"]
    subprocess.run(
        [sys.executable, "-m", "pytest", *arguments], cwd=site.parent / "source", check=True
    )
