"""The engine knows no built-in pass, and the passes know only the public API."""

import ast
from pathlib import Path

import graphopt

ROOT = Path(__file__).parent.parent


def imports(folder):
    """Each absolute import in the folder, as (file, module, names)."""
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    for path in files:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name, []) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield path.name, node.module, [alias.name for alias in node.names]


def test_the_engine_does_not_import_the_passes():
    tops = {module.partition(".")[0] for _, module, _ in imports("graphopt")}
    assert not tops & {"graphopt_passes", "passes"}


def test_the_passes_import_only_the_public_api():
    for file, module, names in imports("passes"):
        assert not module.startswith("graphopt."), file
        assert module != "graphopt" or set(names) <= set(graphopt.__all__), file


def test_every_public_name_exists():
    assert all(hasattr(graphopt, name) for name in graphopt.__all__)
