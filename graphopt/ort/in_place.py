"""A job that runs a decoder as a server does: with each past and its present in one buffer."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphopt.base.types import Array
from graphopt.ort.arrays import Feeds, fetch
from graphopt.ort.session import Backend, Program, RunError, Session

_SPARE_PLACES, _STALE = 5, 1000
# The same kernels run on the same numbers, which only lie further apart.
_ULPS = 16


def differs_in_place(
    program: Program, backend: Backend, samples: Sequence[Feeds], caches: Mapping[str, int]
) -> str | None:
    """How the results then differ from those with growing caches, if they do.

    caches: the position of the output that each input is the past of.
    """
    session = Session(program, backend)
    for sample in samples:
        feeds = {name: fetch(item) for name, item in program.named(sample).items()}
        expected = session.run(feeds)
        buffers = {name: _buffer(feeds[name], expected[at]) for name, at in caches.items()}
        try:
            actual = session.run_in_place(feeds | buffers, caches)
        except RunError as error:
            return f"it fails with past and present in one buffer: {error}"
        for at, (old, new) in enumerate(zip(expected, actual, strict=True)):
            if not _agree(old, new[:, :, : old.shape[2]] if at in caches.values() else new):
                return f"output {at + 1} is another with past and present in one buffer"
    return None


def _buffer(past: Array, present: Array) -> Array:
    room = present.shape[2] - past.shape[2] + _SPARE_PLACES
    return np.pad(past, [(0, 0), (0, 0), (0, room), (0, 0)], constant_values=_STALE)


def _agree(old: Array, new: Array) -> bool:
    if old.shape != new.shape or old.dtype.kind != "f":
        return np.array_equal(old, new)
    scale = np.abs(old).max(where=np.isfinite(old), initial=0)
    return np.allclose(old, new, 0, _ULPS * np.finfo(old.dtype).eps * scale, equal_nan=True)
