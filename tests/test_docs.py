"""Every code block in the docs, run in the order in which a reader meets them.

A page runs in a folder of its own, with the tiny models of `doc_files.py`. A block whose first line
is `# NAME.py` or `# NAME.toml` is saved as that file. What cannot run here is listed in
`COMMANDS_NOT_RUN` and `BLOCKS_NOT_RUN`, with the reason and a check that stands in for the run.
A block that is neither run nor listed fails its page.
"""

import ast
import os
import re
import shlex
import subprocess
import sys
import tomllib
from collections import Counter
from dataclasses import fields
from pathlib import Path

import onnx
import pytest
import typer

import graphopt
from graphopt import cli
from graphopt.base.options import FLAGS
from graphopt.check.evidence import Evidence
from graphopt.cli.app import app
from graphopt.report.data import Report
from graphopt.rewrite.records import RewriteRecord
from graphopt.testing import normal, operators, parse
from tests.doc_files import write_files

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = {
    path.stem: path.read_text("utf-8")
    for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md")))
}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
FENCE = re.compile(r"^[ >]*(?:```|~~~)", re.MULTILINE)
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.(?:py|toml|onnx))\n")

# What the page says that its examples print.
PRINTED = {
    "fusions": [r"1 GroupNorm patterns? found; `--opset 21` fuses"],
    "interface": [r"edit probabilities", r"sigmoid_out"],
    "padding": [r"(?s)padded tokens are skipped.*padded tokens are skipped"],
    "pipelines": [r"dist/device.onnx: built", r"dist/device.onnx: up to date"],
    "plugins": [r"reciprocal +1 +0 +0", r"half-right +1 +2 +0", r"plain-relu +1", r"\d nodes"],
    "precision": [r"truncate \(\d"],
    "python": [r"did you mean 'clean-up'"],
    "runtimes": [r"In onnxruntime [\d.]+: verified"],
    "speed": [r"Speed-up over the original"],
}
# How long graphopt times a model, in seconds. The examples need a figure, but not a steady one.
TIMINGS = ("run.single._BRIEF_SECONDS", "folder.timing._BRIEF_SECONDS")
BRIEFLY = 0.01


def make_has_the_targets(words):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    assert set(words[1:]) <= set(targets)


def the_project_has_what_is_installed(words):
    for extras in re.findall(r"\.\[(.*)\]", " ".join(words)):
        assert set(extras.split(",")) <= set(PROJECT["optional-dependencies"])
    if "-r" in words:
        the_last_path_exists(words)


def the_last_path_exists(words):
    assert (ROOT / words[-1]).exists()


def the_export_has_a_stand_in(words):
    assert Path(words[-1]).is_dir()


def the_script_has_the_flags(words):
    path = ROOT / (words[2].replace(".", "/") if words[1] == "-m" else words[1])
    script = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
    source = script.read_text("utf-8")
    flags = [word.partition("=")[0] for word in words if word.startswith("--")]
    end = flags.index("--") if "--" in flags else len(flags)
    assert [flag for flag in flags[:end] if f'"{flag}"' not in source] == []
    assert set(flags[end + 1 :]) <= {flag.name for flag in FLAGS.values()}


def it_compiles(text):
    compile(text, "docs", "exec")


def pre_commit_accepts_it(text):
    from pre_commit import clientlib

    Path("hooks.yaml").write_text(text)
    [repository] = clientlib.load_config("hooks.yaml")["repos"]
    offered = {hook["id"] for hook in clientlib.load_manifest(ROOT / ".pre-commit-hooks.yaml")}
    assert {hook["id"] for hook in repository["hooks"]} <= offered


def it_names_our_group_and_a_plugin(text):
    [(group, entries)] = tomllib.loads(text)["project"]["entry-points"].items()
    assert group in PROJECT["entry-points"]
    assert all("hookimpl" in Path(f"{module}.py").read_text() for module in entries.values())


def the_table_of_axes_has_the_lines(text):
    table = ast.unparse(ast.parse((ROOT / "graphopt/graph/axes/table.py").read_text("utf-8")))
    assert set(ast.unparse(ast.parse(text)).splitlines()) <= set(table.splitlines())


# By how a command starts: why it does not run here, and what is checked instead.
COMMANDS_NOT_RUN = {
    "make ": ("it sets up an environment, or runs these tests", make_has_the_targets),
    ".venv/bin/python -m pytest ": ("it runs these tests", the_last_path_exists),
    "pip install ": ("it changes the environment", the_project_has_what_is_installed),
    "source .ci/": ("it installs a driver; .ci/run does that", the_last_path_exists),
    "optimum-cli export ": ("it needs torch and the hub", the_export_has_a_stand_in),
    "python -m benchmarks.": ("it needs the corpus, or minutes", the_script_has_the_flags),
    "python benchmarks/": ("it needs torch and the hub", the_script_has_the_flags),
}
# The same for blocks.
BLOCKS_NOT_RUN = {
    "import torch\n": ("it needs torch; the tests keep what it exports", it_compiles),
    "from optimum.": ("it needs Optimum and torch", it_compiles),
    "repos:\n": ("pre-commit would clone and install graphopt", pre_commit_accepts_it),
    "[project.entry-points.": ("it has to be installed", it_names_our_group_and_a_plugin),
    "_equation(": ("it is an excerpt from the source", the_table_of_axes_has_the_lines),
}


def stand_in(table, text):
    return next((check for start, (_, check) in table.items() if text.startswith(start)), None)


def commands(text):
    lines = (line.removeprefix("$ ") for line in text.replace("\\\n", " ").splitlines())
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run_command(words):
    program, *arguments = words
    if check := stand_in(COMMANDS_NOT_RUN, " ".join(words)):
        check(words)
    elif program == "python":
        subprocess.run([sys.executable, *arguments], check=True)
    else:
        assert program == "graphopt", f"run {program}, or list it in COMMANDS_NOT_RUN"
        arguments += ["--seconds", str(BRIEFLY)] * (arguments[0] == "bench")
        assert cli.run(arguments) in exit_codes(arguments), shlex.join(words)


def exit_codes(arguments):
    """Without its GPU or driver, a command gets as far as saying that the provider is missing."""
    provider = arguments[arguments.index("--provider") + 1] if "--provider" in arguments else "cpu"
    is_there = provider == "cpu" or os.environ.get(f"GRAPHOPT_REQUIRE_{provider.upper()}")
    return (0,) if is_there else (0, 3)


def run_block(language, text, namespace):
    named = FILE_NAME.match(text)
    if check := stand_in(BLOCKS_NOT_RUN, text):
        check(text)
    elif named and named[1].endswith(".onnx"):  # A listing of that model's nodes.
        assert Counter(re.findall(r"\b([A-Z]\w+)[<(]", text)) == operators(onnx.load(named[1]))
    elif named:
        Path(named[1]).write_text(text, "utf-8")
    elif language == "python":
        exec(text, namespace)
    else:
        assert language in ("", "sh", "console"), "run this block, or list it in BLOCKS_NOT_RUN"
        for words in commands(text):
            run_command(words)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if FENCE.search(text)])
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    blocks = BLOCK.findall(PAGES[page])
    assert len(FENCE.findall(PAGES[page])) == 2 * len(blocks), "a fence of an unknown form"
    monkeypatch.chdir(tmp_path)
    for timing in TIMINGS:
        monkeypatch.setattr(f"graphopt.{timing}", BRIEFLY)
    words = Counter(word for _, text in blocks for word in re.findall(r"[\w./-]+", text))
    write_files(set(words))
    namespace = {}
    for language, text in blocks:
        run_block(language, text, namespace)
    assert [path.name for path in tmp_path.glob("*.py") if words[path.name] < 2] == [], "never run"
    printed = "".join(capsys.readouterr())
    assert "left out:" not in printed
    assert [pattern for pattern in PRINTED.get(page, ()) if not re.search(pattern, printed)] == []


def test_all_that_is_listed_as_not_run_is_still_in_the_docs():
    text = "".join(text for page in PAGES.values() for _, text in BLOCK.findall(page))
    assert [start for start in (*COMMANDS_NOT_RUN, *BLOCKS_NOT_RUN) if start not in text] == []


@pytest.mark.parametrize(
    ("language", "text"),
    [("sh", "curl model.onnx\n"), ("json", "{}\n"), ("sh", "graphopt passes --unknown\n")],
)
def test_a_block_that_does_not_run_fails(language, text):
    with pytest.raises(AssertionError):
        run_block(language, text, {})


def defined_in(page):
    namespace = {}
    for _, text in BLOCK.findall(PAGES[page]):
        exec(text, namespace)
    return namespace


GATE = """h = Add(x, bias)  left, right = Split<axis = -1, num_outputs = 2>(h)
    gate = Gelu(right)  y = Mul(left, gate)"""
NODES_FOR_RULES = {
    "merge_factors": "h = Mul(x, a)  y = Mul(h, b)",
    "merge_scales": "h = Mul(x, a)  view = Reshape(h, same)  y = Div(view, b)",
    "drop_abs": "h = Relu(x)  square = Mul(h, h)  y = Abs(square)",
    "bias_split_gelu": GATE,
    "drop_identities": "h = Identity(x)  y = Neg(h)",
    "drop_reshape": "sizes = Shape(x)  y = Reshape(x, sizes)",
}


def test_each_rule_in_the_docs_fires():
    defined = defined_in("rules") | defined_in("shapes")
    written = re.findall(
        r"^@(?:graph_)?rule\b.*\ndef (\w+)", PAGES["rules"] + PAGES["shapes"], re.M
    )
    for name in written:
        graph = f"""g (float[B,T,2560] x) => (float[?,?,?] y)
            <float a = {{2}}, float b = {{3}}, int64[3] same = {{0, 0, 0}}>
            {{ {NODES_FOR_RULES[name]} }}"""
        model = parse(graph, opset=20, bias=normal(2560))
        target = "ort-cuda" if name == "bias_split_gelu" else "portable"
        example = graphopt.Pass("example", [defined[name]])
        options = {"plugins": [example], "passes": ["example"], "target": target}
        report = graphopt.optimize(model, **options, strict=True).report
        assert [record.rule for record in report.rewrites if record.committed] == [name]
    assert sorted(written) == sorted(NODES_FOR_RULES)


def test_every_path_into_the_repository_exists():
    folders = "benchmarks|examples|graphopt|passes|tests|\\.ci"
    paths = (
        path for text in PAGES.values() for path in re.findall(f"`((?:{folders})/\\S*)`", text)
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []


def anchors(text):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    source, broken = (ROOT if page.isupper() else DOCS) / f"{page}.md", []
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", PAGES[page])):
        path = source.parent / name if name else source
        if not path.exists() or (anchor and anchor not in anchors(path.read_text("utf-8"))):
            broken.append(f"{name}#{anchor}")
    assert broken == []


def test_every_flag_is_documented():
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for each in command.params for flag in each.opts}
    assert [
        flag for flag in sorted(flags) if flag[0] == "-" and f"`{flag}" not in PAGES["cli"]
    ] == []


def test_every_key_of_the_report_is_documented():
    keys = [each.name for kind in (Report, RewriteRecord, Evidence) for each in fields(kind)]
    assert [key for key in keys if f"`{key.removesuffix('_name')}`" not in PAGES["reports"]] == []


def test_every_field_of_a_target_is_documented():
    names = [each.name for each in fields(graphopt.Target)]
    assert [name for name in names if f"`{name}`" not in PAGES["targets"]] == []
