"""What is installed."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

_RUNTIMES = ("onnxruntime", "onnxruntime-gpu")


def versions() -> dict[str, str]:
    """Those that decide what a run writes."""
    names = ("graphopt", "onnx", "onnx-ir", *_RUNTIMES, "numpy")
    return _installed(*names) | {"python": platform.python_version()}


def wheel_conflict() -> str | None:
    if len(_installed(*_RUNTIMES)) < len(_RUNTIMES):
        return None
    return (
        "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files; run "
        "`pip uninstall -y onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`"
    )


def _installed(*names: str) -> dict[str, str]:
    found = {}
    for name in names:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
