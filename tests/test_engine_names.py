"""The engine names no pass, precision or target. What it needs of one is a field."""

import ast
import re
from pathlib import Path

import graphopt
from graphopt.base.options import Role, options_for
from graphopt.plugins.registry import load_registry

ENGINE = Path(graphopt.__file__).parent
# The declaration of what users may ask for, and a program that asks as a user would.
USERS_WORDS = ("base/options.py", "demo/")
# Element types share their names with precisions: `np.int8`, or `--io-type x=float16`.
TYPE_NAMES = ("interface/io_types.py",)


def names_in(source, names, precisions):
    """The names in the strings of `source` but its docstrings, and the precisions that it reads."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    word = re.compile(rf"(?<!\w)(?<!\w-)(?:{'|'.join(map(re.escape, names))})(?![\w-])")
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and node not in docstrings
        ):
            yield from word.findall(node.value)
        elif isinstance(node, ast.Attribute) and node.attr in precisions:
            if ast.unparse(node.value) not in ("np", "ml_dtypes"):
                yield node.attr
        elif isinstance(node, ast.keyword) and node.arg in precisions:
            yield node.arg


def test_the_engine_names_no_pass_precision_or_target():
    registry, precisions = load_registry(), options_for(Role.FORM)
    names = [*filter(registry.is_builtin, registry.passes), *registry.targets]
    found = {}
    for path in ENGINE.rglob("*.py"):
        file = path.relative_to(ENGINE).as_posix()
        named = set(names_in(path.read_text(encoding="utf-8"), names, precisions))
        if named - set(precisions if file in TYPE_NAMES else ()) and not file.startswith(
            USERS_WORDS
        ):
            found[file] = sorted(named)
    assert found == {}


def test_each_way_of_naming_is_found():
    source = """if options.int4 or target == "ort-cpu": fail(f"use --int8 {x}", np.int4, "uint8")"""
    found = names_in(source, ["int8", "ort-cpu"], ["int4"])
    assert sorted(found) == ["int4", "int8", "ort-cpu"]
