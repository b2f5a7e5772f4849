"""Describing an exception that came out of a plugin."""

import importlib
import traceback
from pathlib import Path

import pluggy

_CALLERS = [
    Path(__file__).parents[1],
    *(Path(m.__file__ or "").parent for m in (pluggy, importlib)),
]


def describe_fault(error: BaseException) -> str:
    """One line with the exception, and the last place in the plugin's own file that it passed."""
    summary = f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not _is_callers(f.filename)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f"{summary} ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else summary


def _is_callers(filename: str) -> bool:
    return filename.startswith("<frozen") or any(map(Path(filename).is_relative_to, _CALLERS))
