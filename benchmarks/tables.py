"""Markdown output, and the summary rows that the benchmarks share."""

import os
import platform
import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import packages_distributions, version

from .models import REFERENCE


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in [header, ["---", *["--:"] * (len(header) - 1)], *rows]:
        print("|", " | ".join(map(str, row)), "|")


def print_setting(tools: Iterable[str]) -> None:
    optimizers = [tool for tool in tools if tool != "onnxruntime"]
    distributions = [*optimizers, *packages_distributions()["onnxruntime"]]
    versions = ", ".join(f"{name} {version(name)}" for name in distributions)
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}; Python {platform.python_version()}, {versions}")


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def mean_rows(ratios: dict[str, list[float | None]]) -> Iterator[list[str]]:
    """A row of geometric means for each group of models. None leaves a ratio out."""
    for group, is_reference in (("reference", True), ("further", False)):
        rows = [row for name, row in ratios.items() if (name in REFERENCE) == is_reference]
        if rows:
            means = [_mean(column) for column in zip(*rows, strict=True)]
            yield [f"**Geometric mean, {len(rows)} {group}**", *means]


def _mean(ratios: Sequence[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio is not None]
    if not known:
        return ""
    left_out = "" if len(known) == len(ratios) else f" (of {len(known)})"
    return f"**{statistics.geometric_mean(known):.3f}**{left_out}"
