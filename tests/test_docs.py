"""The examples in the docs, run in the order in which a reader meets them."""

import re
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer

from graphopt import cli
from graphopt.check.evidence import Evidence
from graphopt.cli.app import app
from graphopt.report.data import Report
from graphopt.rewrite.records import RewriteRecord
from graphopt.testing import normal, parse

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.(?:py|toml))\n")
MODEL = """g (float[batch,4] x) => (float[batch,4] y) <float three = {3}> {
    a = Div(x, three)  b = Sum(a, x)  c = LeakyRelu<alpha = 0.0>(b)  d = Sin(c)  y = Relu(d)
}"""
PRINTED = {
    "cli": [],
    "interface": [r"edit probabilities"],
    "pipelines": [r"dist/device.onnx: built", r"dist/device.onnx: up to date"],
    "plugins": [r"reciprocal +1 +0 +0", r"half-right +1 +2 +0", r"plain-relu +1", r"\d nodes"],
    "python": [r"did you mean 'clean-up'"],
    "reports": [],
    "runtimes": [r"In onnxruntime [\d.]+: verified"],
}


@pytest.mark.parametrize("page", PRINTED)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(MODEL), "model.onnx")
    np.savez("inputs.npz", x=normal(2, 4))
    namespace = {}
    for language, text in BLOCK.findall((DOCS / f"{page}.md").read_text(encoding="utf-8")):
        if named := FILE_NAME.match(text):
            Path(named[1]).write_text(text)
        elif language == "python":
            exec(text, namespace)
        elif language == "sh":
            for program, *arguments in map(shlex.split, text.splitlines()):
                if program == "python":
                    subprocess.run([sys.executable, *arguments], check=True)
                else:
                    assert cli.run(arguments) == 0
    printed = "".join(capsys.readouterr())
    assert "left out:" not in printed
    assert [pattern for pattern in PRINTED[page] if not re.search(pattern, printed)] == []


def test_every_flag_is_documented():
    page = (DOCS / "cli.md").read_text(encoding="utf-8")
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for each in command.params for flag in each.opts}
    assert [flag for flag in sorted(flags) if flag[0] == "-" and f"`{flag}" not in page] == []


def test_every_key_of_the_report_is_documented():
    page = (DOCS / "reports.md").read_text(encoding="utf-8")
    keys = [each.name for kind in (Report, RewriteRecord, Evidence) for each in fields(kind)]
    assert [key for key in keys if f"`{key.removesuffix('_name')}`" not in page] == []
