"""Writes the table behind --ort-version from real wheels, or holds it to them.

    python -m benchmarks.ort_releases write PYTHON...
    python -m benchmarks.ort_releases check [--models DIR] PYTHON...

Each PYTHON has one release of onnxruntime, and NumPy. `check` loads ONNX's node test cases, or the
models in DIR, in each, and lists those for which the table names another release than the first
that loads them.
"""

import argparse
import json
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import onnx
import onnx_ir as ir

from graphopt import Builder
from graphopt.base.spelling import operator_name
from graphopt.files.load import load
from graphopt.graph.header import minimize_header
from graphopt.graph.shapes import Shapes
from graphopt.runtimes.releases import Release, oldest_release

from ..node_cases import collect
from .probes import write_probes

_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
_OPEN_END = 1000


def survey(python: str, folder: Path) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        script = Path(__file__).with_name("survey.py")
        subprocess.run([python, script, folder, answer], check=True)
        return json.loads(answer.read_text())


def features(found: dict) -> Iterator[tuple[str, str]]:
    """Each as its operator and a detail, in the words of `graphopt.runtimes.releases`."""
    kernels = defaultdict(list)
    for domain, name, *rest in found["kernels"]:
        kernels[domain, name].append(rest)
    for schema in (each for each in found["schemas"] if each["domain"] in _DOMAINS):
        domain, name, since = schema["domain"], schema["name"], schema["since"]
        subject, is_standard = operator_name(domain, name), onnx.defs.has(name, since, domain)
        serving = [
            types
            for first, last, types in kernels[domain, name]
            if first == since or first < since <= last < _OPEN_END
        ]
        details = {"kernel"} if serving else set()
        if is_standard:
            subject, formal = f"{subject}-{since}", onnx.defs.get_schema(name, since, domain)
            if not serving and (formal.has_function or formal.has_context_dependent_function):
                serving = [dict.fromkeys(schema["input"] + schema["output"], _EXPANDED)]
        else:
            details.update(["", *schema["attributes"]])
        for kind in ("input", "output"):
            for at, variable in enumerate(schema[kind]):
                details.update([] if is_standard else [f"{kind}{at}"])
                names = {each for types in serving for each in types.get(variable, ())}
                # ONNX Runtime computes float16 in float32 where it has no kernel.
                names.update(["tensor(float16)"] if "tensor(float)" in names else [])
                tensors = (each[7:-1] for each in names if each.startswith("tensor("))
                details.update(f"{kind}{at}={each}" for each in tensors)
        yield from ((subject, detail) for detail in {*details, *([""] if serving else [])})


# What an operator with no kernel takes, when ONNX Runtime expands its function.
_EXPANDED = [f"tensor({name})" for name in ("float", "double", "int32", "int64", "bool")]


def write(pythons: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        probes = write_probes(Path(folder))
        surveys = [survey(python, Path(folder)) for python in pythons]
    releases = {Release.named(each["version"]): each for each in surveys}
    arrivals: dict[tuple[str, str], object] = {}
    for release in sorted(releases):
        working = (probes[stem] for stem in releases[release]["working"])
        for feature in (*features(releases[release]), *working):
            arrivals.setdefault(feature, release)
    rows = defaultdict(list)
    for (subject, detail), release in (dict.fromkeys(probes.values(), "never") | arrivals).items():
        # What comes with its operator goes without saying.
        if release != min(releases) and (not detail or release != arrivals.get((subject, ""))):
            rows[str(release), subject].append(detail)
    lines = [
        f"# onnxruntime {min(releases)} to {max(releases)}, by `python -m benchmarks.ort_releases`",
        f"{min(releases)}\toldest",
        *sorted("\t".join([*key, *sorted(details)]).strip() for key, details in rows.items()),
    ]
    table = files("graphopt.runtimes") / "ort_releases.txt"
    Path(str(table)).write_text("\n".join(lines) + "\n")


def check(pythons: list[str], folder: Path) -> None:
    surveys = {Release.named(it["version"]): it for it in (survey(p, folder) for p in pythons)}
    outcomes = defaultdict(list)
    for path in sorted(folder.glob("*.onnx")):
        loading = [release for release, found in surveys.items() if path.stem in found["working"]]
        if loading:
            model = load(path)
            need, first = oldest_release(Builder(model, Shapes(model))), min(loading)
            word = "too old" if need.release < first else "too new" if need.release > first else ""
            outcomes[word].append(f"{path.stem}: {need.release} ({need.feature}), not {first}")
    print(f"{len(outcomes.pop('', ()))} right")
    for word, lines in outcomes.items():
        print(f"{len(lines)} {word}", *lines, sep="\n  ")


def main() -> None:
    parser = argparse.ArgumentParser(description="The table of ONNX Runtime's releases.")
    parser.add_argument("action", choices=["write", "check"])
    parser.add_argument("--models", metavar="DIR", type=Path)
    parser.add_argument("pythons", metavar="PYTHON", nargs="+")
    args = parser.parse_args()
    if args.action == "write":
        return write(args.pythons)
    with tempfile.TemporaryDirectory() as folder:
        for case in () if args.models else collect():
            minimize_header(model := ir.from_proto(case.model))
            ir.save(model, Path(folder, f"{case.name}.onnx"))
        return check(args.pythons, args.models or Path(folder))


if __name__ == "__main__":
    main()
