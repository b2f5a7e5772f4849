"""Operators that look their input up in their attributes: which inputs reach which entries.

A random input seldom meets one key of a table or one leaf of a tree.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.graph.constants import constant_tensor
from graphopt.graph.value_table import ValueTable

_MOST_KEYS = 32
_KEYS = frozenset(
    """cats_int64s cats_strings classes_strings delimiter ignore_index keys_floats keys_int64s
    keys_strings keys_tensor pattern pool_int64s pool_strings replaced_value_float
    replaced_value_int64 stopwords threshold""".split()
)
# In the order in which TreeEnsemble numbers them.
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")

Entry = tuple[Any, Hashable]
"""An input, and what a node makes of it."""
Box = dict[int, tuple[np.float32, np.float32]]
"""The least and the greatest value of each feature that a path through a tree tests."""


def keys_of(nodes: Iterable[ir.Node]) -> tuple[list[Any], list[Any]]:
    """Some numbers or strings that `nodes` look up, and some that they disagree on."""
    tables = [dict.fromkeys(_keyed_entries(node)) for node in nodes]
    return _keys(entry for table in tables for entry in table), _keys(_disputed(tables))


def rows_of(nodes: Iterable[ir.Node]) -> Array | None:
    """Rows of features in the corners of leaves that the trees among `nodes` disagree on.

    NaN stands for a feature that may have any value.
    """
    table, forests = ValueTable({}), [n for n in nodes if n.op_type.startswith("TreeEnsemble")]
    distinct = list({table.operator(node): node for node in forests}.values())
    if len(distinct) < 2:
        return None
    corners = _keys(_disputed([dict.fromkeys(_leaf_entries(node)) for node in distinct]))
    width = max((feature + 1 for corner in corners for feature, _ in corner), default=0)
    rows = np.full((len(corners), width), np.nan)
    for row, corner in zip(rows, corners, strict=True):
        for feature, number in corner:
            row[feature] = number
    return rows if rows.size else None


def _disputed(tables: Sequence[Iterable[Entry]]) -> Iterator[Entry]:
    counts = Counter(entry for table in tables for entry in table)
    return (entry for entry, count in counts.items() if count == 1)


def _keys(entries: Iterable[Entry]) -> list[Any]:
    """A few, spread evenly over all."""
    keys = list(dict.fromkeys(key for key, _ in entries))
    return keys[:: -(-len(keys) // _MOST_KEYS) or 1]


def _keyed_entries(node: ir.Node) -> Iterator[Entry]:
    operands = (constant_tensor(value) for value in node.inputs)
    for tensor in (each for each in operands if each is not None and each.dtype.is_string()):
        yield from ((word, node.op_type) for word in _items(tensor))
    if _KEYS.isdisjoint(node.attributes):
        return
    columns = {name: _items(attribute.value) for name, attribute in node.attributes.items()}
    for name in sorted(_KEYS.intersection(columns)):
        keys = re.findall(r"\w+", columns[name][0]) if name == "pattern" else columns[name]
        beside = [column for column in columns.values() if len(column) == len(keys)]
        # Where no other column holds a key's value, its position is its value.
        beside += [list(range(len(keys)))] * (len(beside) < 2)
        yield from zip(keys, zip(*beside, strict=True), strict=True)


def _items(setting: Any) -> list[Any]:
    items = setting.numpy().ravel().tolist() if hasattr(setting, "numpy") else setting
    listed = items if isinstance(items, list | tuple) else [items]
    return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in listed]


def _leaf_entries(node: ir.Node) -> Iterator[Entry]:
    """Two opposite corners of each leaf's box, with what the leaf adds to the result."""
    columns = {
        name.removesuffix("_as_tensor"): _items(attribute.value)
        for name, attribute in node.attributes.items()
    }
    tests, leaves = (_numbered_forest if "tree_roots" in columns else _named_forest)(columns)
    children = {child for test in tests.values() for child in test[-2:]}
    waiting: list[tuple[Hashable, Box]] = [(at, {}) for at in tests if at not in children]
    while waiting:
        at, box = waiting.pop()
        if at in tests:
            mode, feature, level, yes, no = tests.pop(at)
            waiting += zip((yes, no), _split(box, mode, feature, np.float32(level)), strict=True)
            continue
        for corner in (box.items(), [(feature, ends[::-1]) for feature, ends in box.items()]):
            finite = ((f, a if np.isfinite(a) else b) for f, (a, b) in corner)
            yield tuple(sorted(finite)), leaves.get(at)


_Forest = tuple[dict[Hashable, tuple[Any, ...]], dict[Hashable, Hashable]]


def _named_forest(columns: dict[str, list[Any]]) -> _Forest:
    """The tests and the leaves of a TreeEnsembleClassifier or a TreeEnsembleRegressor."""
    names = "treeids nodeids modes featureids values truenodeids falsenodeids".split()
    rows = zip(*(columns.get(f"nodes_{name}", ()) for name in names), strict=False)
    tests: dict[Hashable, tuple[Any, ...]] = {
        (tree, at): (mode, feature, level, (tree, yes), (tree, no))
        for tree, at, mode, feature, level, yes, no in rows
        if mode != "LEAF"
    }
    prefix, leaves = "class" if "class_ids" in columns else "target", dict[Hashable, Hashable]()
    weights = (columns.get(f"{prefix}_{n}", ()) for n in ("treeids", "nodeids", "ids", "weights"))
    for tree, at, *weight in zip(*weights, strict=False):
        leaves[tree, at] = leaves.get((tree, at)), *weight
    return tests, leaves


def _numbered_forest(columns: dict[str, list[Any]]) -> _Forest:
    """The same for a TreeEnsemble, which counts its tests and its leaves apart."""
    names = "modes featureids splits trueleafs truenodeids falseleafs falsenodeids".split()
    rows = zip(*(columns.get(f"nodes_{name}", ()) for name in names), strict=False)
    tests: dict[Hashable, tuple[Any, ...]] = {
        (0, at): (_MODES[mode] if mode < len(_MODES) else "", feature, level, (a, yes), (b, no))
        for at, (mode, feature, level, a, yes, b, no) in enumerate(rows)
    }
    weights = zip(columns.get("leaf_targetids", ()), columns.get("leaf_weights", ()), strict=False)
    return tests, {(1, at): weight for at, weight in enumerate(weights)}


def _split(box: Box, mode: str, feature: int, level: np.float32) -> tuple[Box, Box]:
    """The parts of `box` in which the test holds, and in which it does not."""
    low, high = box.get(feature, (np.float32(-np.inf), np.float32(np.inf)))
    below, above = (np.nextafter(level, np.float32(end)) for end in (-np.inf, np.inf))
    if mode not in _MODES[:4]:
        parts = box | {feature: (level, level)}, box
    else:
        top, bottom = (level, above) if mode in ("BRANCH_LEQ", "BRANCH_GT") else (below, level)
        parts = box | {feature: (low, min(high, top))}, box | {feature: (max(low, bottom), high)}
    return parts[::-1] if mode in ("BRANCH_GTE", "BRANCH_GT", "BRANCH_NEQ") else parts
