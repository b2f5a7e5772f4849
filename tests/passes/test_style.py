"""Rules say what they need in patterns, and leave searching to the engine."""

import ast
import re
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "passes"
WALKING = {"producer", "consumers", "uses", "predecessors", "successors", "sole_consumer"}
LIMIT = re.compile(r"(MAX|MOST|LONGEST).*(DEPTH|STEPS|CHAIN|PATH|FOLLOWED|ACTIVATION)|SEARCH_LIMIT")


class Sources:
    """What each name at the top of a module stands for, and which names it mentions."""

    def __init__(self, texts):
        self.trees = {module: ast.parse(text) for module, text in texts.items()}
        self.definitions, self.imports = {}, {}
        for module, tree in self.trees.items():
            for statement in tree.body:
                if isinstance(statement, ast.ImportFrom) and statement.level:
                    origin = (*module[: -statement.level], *(statement.module or "").split("."))
                    self.imports |= {(module, each.name): origin for each in statement.names}
                self.definitions |= {(module, name): statement for name in _defined(statement)}

    def rules(self):
        return [
            key
            for key, statement in self.definitions.items()
            for decorator in getattr(statement, "decorator_list", ())
            if isinstance(decorator, ast.Call) and getattr(decorator.func, "id", "") == "rule"
        ]

    def walks(self, rule):
        """Whether the rule, or anything that it reaches, goes from a value to a node itself."""
        reached = [rule]
        for module, name in reached:
            statement = self.definitions.get((module, name))
            if origin := self.imports.get((module, name)):
                mentioned = [(origin, name)]
            elif statement is None:
                continue
            elif _walks(statement):
                return True
            else:
                mentioned = [(module, n.id) for n in ast.walk(statement) if isinstance(n, ast.Name)]
            reached += [key for key in dict.fromkeys(mentioned) if key not in reached]
        return False

    def limits(self):
        return [key for key in self.definitions if LIMIT.search(key[1])]


def _defined(statement):
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _walks(statement):
    """To compare the sole consumer with something only asks whether the value is shared."""
    compared = {node.left for node in ast.walk(statement) if isinstance(node, ast.Compare)}
    for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
        method = getattr(call.func, "attr", "")
        if method in WALKING and not (method == "sole_consumer" and call in compared):
            return True
    return False


BUILT_IN = Sources(
    {
        path.relative_to(FOLDER).with_suffix("").parts: path.read_text(encoding="utf-8")
        for path in FOLDER.rglob("*.py")
    }
)


def test_few_pattern_rules_walk_the_graph_by_hand():
    assert len(BUILT_IN.rules()) > 60
    walking = [name for module, name in BUILT_IN.rules() if BUILT_IN.walks((module, name))]
    assert len(walking) <= 15, walking


def test_no_rule_has_a_depth_limit_of_its_own():
    assert BUILT_IN.limits() == []


def test_both_are_found_behind_a_helper():
    sources = Sources(
        {
            ("a", "helpers"): "_MAX_DEPTH = 3\ndef source(x): return x.producer()",
            ("a", "rules"): "from .helpers import source\n"
            "@rule(P)\ndef walking(rw, x): return source(x)\n"
            "@rule(P)\ndef asking(rw, x): return rw.sole_consumer(x) is None",
        }
    )
    assert [sources.walks(rule) for rule in sources.rules()] == [True, False]
    assert sources.limits() == [(("a", "helpers"), "_MAX_DEPTH")]
