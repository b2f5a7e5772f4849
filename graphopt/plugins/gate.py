"""Conditions that a model must meet before `graphopt build` writes it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphopt.base.options import Options
    from graphopt.report.data import Report


@dataclass(frozen=True)
class Candidate:
    """An optimized model that waits at the gates. `path` is a temporary copy of it."""

    model: "ir.Model"
    path: Path
    source: Path
    options: "Options"
    report: "Report"


@dataclass(frozen=True)
class Gate:
    """A key of a model's `gates` table. Plugins supply gates through `graphopt_gates`.

    check: takes the candidate and the key's value, and returns why the model fails, or None.
    parse: converts the value before any work is done, and raises ValueError if it is wrong.
    takes_folder: it is asked once about a folder, and not about each model. The candidate's `path`,
        `source` and `report` are then the folder's, and `model` is its first.
    """

    name: str
    check: Callable[[Candidate, Any], str | None]
    parse: Callable[[Any], Any] = lambda setting: setting
    takes_folder: bool = False
