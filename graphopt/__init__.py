"""An optimizer for ONNX models that checks every rewrite in ONNX Runtime."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx_ir import DataType as DataType
    from onnx_ir import Node as Node
    from onnx_ir import Value as Value

    from graphopt.accuracy import AccuracyMeter as AccuracyMeter
    from graphopt.accuracy import LayerChoice as LayerChoice
    from graphopt.accuracy import decibels as decibels
    from graphopt.api import Result as Result
    from graphopt.api import optimize as optimize
    from graphopt.api import verify as verify
    from graphopt.checking.definitions import Definition as Definition
    from graphopt.checking.definitions import definition as definition
    from graphopt.errors import CheckError as CheckError
    from graphopt.errors import GraphoptError as GraphoptError
    from graphopt.errors import InputError as InputError
    from graphopt.errors import UncheckedError as UncheckedError
    from graphopt.gate import Candidate as Candidate
    from graphopt.gate import Gate as Gate
    from graphopt.options import Options as Options
    from graphopt.plugins.hooks import hookimpl as hookimpl
    from graphopt.plugins.model_pass import model_pass as model_pass
    from graphopt.plugins.surgeon_pass import surgeon_pass as surgeon_pass
    from graphopt.rewrite.builder import Builder as Builder
    from graphopt.rewrite.pattern import Pattern as Pattern
    from graphopt.rewrite.pattern import const as const
    from graphopt.rewrite.pattern import op as op
    from graphopt.rewrite.pattern import optional as optional
    from graphopt.rewrite.proposal import Array as Array
    from graphopt.rewrite.proposal import Decline as Decline
    from graphopt.rewrite.proposal import Replacement as Replacement
    from graphopt.rewrite.proposal import Rewrite as Rewrite
    from graphopt.rewrite.rewriter import Rewriter as Rewriter
    from graphopt.rewrite.rule import Pass as Pass
    from graphopt.rewrite.rule import Phase as Phase
    from graphopt.rewrite.rule import graph_rule as graph_rule
    from graphopt.rewrite.rule import rule as rule
    from graphopt.shapes import Dim as Dim
    from graphopt.shapes import Size as Size
    from graphopt.shapes import at_least as at_least
    from graphopt.target import Target as Target
    from graphopt.timing.latency import bench as bench

# Names load on first use, so that `graphopt --help` and the worker process start quickly.
_MODULES = {
    "graphopt.accuracy": ["AccuracyMeter", "LayerChoice", "decibels"],
    "graphopt.options": ["Options"],
    "graphopt.api": ["Result", "optimize", "verify"],
    "graphopt.checking.definitions": ["Definition", "definition"],
    "graphopt.errors": ["CheckError", "GraphoptError", "InputError", "UncheckedError"],
    "graphopt.gate": ["Candidate", "Gate"],
    "graphopt.plugins.hooks": ["hookimpl"],
    "graphopt.plugins.model_pass": ["model_pass"],
    "graphopt.plugins.surgeon_pass": ["surgeon_pass"],
    "graphopt.rewrite.builder": ["Builder"],
    "graphopt.rewrite.pattern": ["Pattern", "const", "op", "optional"],
    "graphopt.rewrite.proposal": ["Array", "Decline", "Replacement", "Rewrite"],
    "graphopt.rewrite.rewriter": ["Rewriter"],
    "graphopt.rewrite.rule": ["Pass", "Phase", "graph_rule", "rule"],
    "graphopt.shapes": ["Dim", "Size", "at_least"],
    "graphopt.target": ["Target"],
    "graphopt.timing.latency": ["bench"],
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
