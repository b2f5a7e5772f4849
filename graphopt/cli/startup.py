"""Getting a command that runs models off to a quick start."""

import importlib
import sys
from types import ModuleType
from typing import Any

from graphopt.ort.worker import WORKER

# onnx-ir imports these for arithmetic on sizes, which graphopt does not ask of it.
_SELDOM_USED = ("sympy", "onnx_ir._symbolic_shapes")


class _Deferred(ModuleType):
    """Stands in for a module until one of its names is read."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def start_early() -> None:
    """Have the worker load ONNX Runtime while this process loads onnx, and nothing needless."""
    WORKER.start()
    if "onnx_ir" not in sys.modules:
        for name in _SELDOM_USED:
            sys.modules.setdefault(name, _Deferred(name))
