"""An optimizer for ONNX models that checks every rewrite in ONNX Runtime."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx_ir import DataType as DataType
    from onnx_ir import Node as Node
    from onnx_ir import Value as Value

    from graphopt.accuracy.metrics import AccuracyMeter as AccuracyMeter
    from graphopt.accuracy.metrics import LayerChoice as LayerChoice
    from graphopt.accuracy.metrics import decibels as decibels
    from graphopt.api import Result as Result
    from graphopt.api import bench as bench
    from graphopt.api import optimize as optimize
    from graphopt.api import verify as verify
    from graphopt.base.errors import CheckError as CheckError
    from graphopt.base.errors import GraphoptError as GraphoptError
    from graphopt.base.errors import InputError as InputError
    from graphopt.base.errors import UncheckedError as UncheckedError
    from graphopt.base.options import Options as Options
    from graphopt.base.types import Array as Array
    from graphopt.check.definitions import Definition as Definition
    from graphopt.check.definitions import definition as definition
    from graphopt.graph.builder import Builder as Builder
    from graphopt.graph.decline import Decline as Decline
    from graphopt.graph.shapes import Dim as Dim
    from graphopt.graph.shapes import Size as Size
    from graphopt.graph.shapes import at_least as at_least
    from graphopt.plugins.edit import Edit as Edit
    from graphopt.plugins.gate import Candidate as Candidate
    from graphopt.plugins.gate import Gate as Gate
    from graphopt.plugins.hooks import hookimpl as hookimpl
    from graphopt.plugins.model_pass import model_pass as model_pass
    from graphopt.plugins.surgeon_pass import surgeon_pass as surgeon_pass
    from graphopt.rewrite.pattern.core import Pattern as Pattern
    from graphopt.rewrite.pattern.core import optional as optional
    from graphopt.rewrite.pattern.operators import op as op
    from graphopt.rewrite.pattern.paths import Path as Path
    from graphopt.rewrite.pattern.paths import analysis as analysis
    from graphopt.rewrite.pattern.paths import followed_by as followed_by
    from graphopt.rewrite.pattern.paths import only_used_by as only_used_by
    from graphopt.rewrite.pattern.paths import through as through
    from graphopt.rewrite.pattern.paths import used_by as used_by
    from graphopt.rewrite.pattern.values import attr as attr
    from graphopt.rewrite.pattern.values import const as const
    from graphopt.rewrite.pattern.values import constraint as constraint
    from graphopt.rewrite.pattern.values import dims as dims
    from graphopt.rewrite.pattern.values import exclusive as exclusive
    from graphopt.rewrite.pattern.values import extractor as extractor
    from graphopt.rewrite.pattern.values import scalar as scalar
    from graphopt.rewrite.pattern.values import value as value
    from graphopt.rewrite.proposal import Replacement as Replacement
    from graphopt.rewrite.proposal import Rewrite as Rewrite
    from graphopt.rewrite.rewriter import Rewriter as Rewriter
    from graphopt.rewrite.rule import Pass as Pass
    from graphopt.rewrite.rule import Phase as Phase
    from graphopt.rewrite.rule import graph_rule as graph_rule
    from graphopt.rewrite.rule import rule as rule
    from graphopt.rewrite.target import Target as Target
    from graphopt.runtimes.runtime import Runtime as Runtime

# Names load on first use, so that `graphopt --help` and the worker process start quickly.
_MODULES = {
    "graphopt.accuracy.metrics": ["AccuracyMeter", "LayerChoice", "decibels"],
    "graphopt.base.options": ["Options"],
    "graphopt.api": ["Result", "bench", "optimize", "verify"],
    "graphopt.check.definitions": ["Definition", "definition"],
    "graphopt.base.errors": ["CheckError", "GraphoptError", "InputError", "UncheckedError"],
    "graphopt.plugins.edit": ["Edit"],
    "graphopt.plugins.gate": ["Candidate", "Gate"],
    "graphopt.plugins.hooks": ["hookimpl"],
    "graphopt.plugins.model_pass": ["model_pass"],
    "graphopt.plugins.surgeon_pass": ["surgeon_pass"],
    "graphopt.graph.builder": ["Builder"],
    "graphopt.rewrite.pattern.core": ["Pattern", "optional"],
    "graphopt.rewrite.pattern.operators": ["op"],
    "graphopt.rewrite.pattern.paths": [
        "Path",
        "analysis",
        "followed_by",
        "only_used_by",
        "through",
        "used_by",
    ],
    "graphopt.rewrite.pattern.values": [
        "attr",
        "const",
        "constraint",
        "dims",
        "exclusive",
        "extractor",
        "scalar",
        "value",
    ],
    "graphopt.base.types": ["Array"],
    "graphopt.graph.decline": ["Decline"],
    "graphopt.rewrite.proposal": ["Replacement", "Rewrite"],
    "graphopt.rewrite.rewriter": ["Rewriter"],
    "graphopt.rewrite.rule": ["Pass", "Phase", "graph_rule", "rule"],
    "graphopt.graph.shapes": ["Dim", "Size", "at_least"],
    "graphopt.rewrite.target": ["Target"],
    "graphopt.runtimes.runtime": ["Runtime"],
    "onnx_ir": ["DataType", "Node", "Value"],
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'graphopt' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
