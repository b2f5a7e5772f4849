"""The jobs behind lossy rewrites: sessions that stay open, and the size of an error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.base.types import Array
from graphopt.ort.arrays import Feeds
from graphopt.ort.session import Backend, Program, RunError, Session

_open: dict[int, Session] = {}


def run_open(key: int, program: Program, backend: Backend, feeds: Feeds) -> list[Any]:
    """Run `program` in the session that is kept under `key` until `close`."""
    if key in _open:
        _open[key].rewind()
    else:
        _open[key] = Session(program, backend)
    return _open[key].run(feeds)


def close(key: int) -> None:
    _open.pop(key, None)


@dataclass(frozen=True, order=True)
class Deviation:
    """The root mean square difference, and the largest one over the output's scale."""

    rms: float
    relative: float
    case: int


def largest_error(
    old: Program, new: Program, backend: Backend, cases: Sequence[Feeds]
) -> Deviation | str:
    """The deviation of the worst output in the worst case, or why the new side fails."""
    before = Session(old, backend)
    expected = [before.run(feeds) for feeds in cases]
    try:
        after = Session(new, backend)
        actual = [after.run(feeds) for feeds in cases]
    except RunError as error:
        return str(error)
    return max(
        _deviation(np.asarray(exact), np.asarray(lossy), case)
        for case in range(len(cases))
        for exact, lossy in zip(expected[case], actual[case], strict=True)
    )


def _deviation(expected: Array, actual: Array, case: int) -> Deviation:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return Deviation(math.inf, math.inf, case)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return Deviation(math.inf, math.inf, case)
    exact = expected[finite].astype(np.float64)
    errors = np.abs(exact - actual[finite])
    rms = math.sqrt(errors @ errors / max(len(errors), 1))
    return Deviation(rms, float(errors.max(initial=0) / (np.abs(exact).max(initial=0) or 1)), case)
