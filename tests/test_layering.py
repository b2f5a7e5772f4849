"""Each folder imports only from those below it, and the passes know only the public API."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import graphopt
from graphopt import toolkit

ROOT = Path(__file__).parent.parent
FROM_THE_BOTTOM = (
    "base files graph opset interface ort check,accuracy rewrite runtimes report plugins run "
    "folder api toolkit commands testing demo cli __main__"
).split()
HEIGHT = {name: height for height, row in enumerate(FROM_THE_BOTTOM) for name in row.split(",")}


def imports(folder):
    """Each import in the folder, as (importing module, imported module, names)."""
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    for path in files:
        here = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((here, tuple(alias.name.split(".")), []) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = here[: -node.level] if node.level else ()
                module = (*start, *(node.module.split(".") if node.module else ()))
                yield here, module, [alias.name for alias in node.names]


def test_the_engine_imports_only_downwards():
    for here, module, names in imports("graphopt"):
        assert module[0] not in ("graphopt_passes", "passes"), here
        if module[0] == "graphopt" and here[1] != "__init__":
            # Public names come by way of `api`.
            layers = module[1:2] or [name if name in HEIGHT else "api" for name in names]
            assert max(HEIGHT[layer] for layer in layers) <= HEIGHT[here[1]], (here, module)


def test_the_only_loose_module_is_the_api():
    assert {path.stem for path in ROOT.glob("graphopt/*.py")} == {"__init__", "__main__", "api"}


def test_the_folders_of_the_passes_form_no_cycle():
    needs = defaultdict(set)
    for here, module, _ in imports("passes"):
        if module[0] == "passes" and module[1] != here[1]:
            needs[here[1]].add(module[1])
    assert list(graphlib.TopologicalSorter(needs).static_order())[-1] == "__init__"


def test_the_passes_import_only_the_public_api():
    for here, module, names in imports("passes"):
        if module[0] == "graphopt":
            public = {("graphopt",): graphopt, ("graphopt", "toolkit"): toolkit}
            assert module in public and set(names) <= set(public[module].__all__), here


def test_every_public_name_exists():
    assert all(hasattr(graphopt, name) for name in graphopt.__all__)
