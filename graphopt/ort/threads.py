"""Several runs of one session at a time.

That uses the cores better than threads within a run do, since many kernels have none.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np

from graphopt.base.progress import counting

T = TypeVar("T")
R = TypeVar("R")

_MOST_CORES = 8
_AVAILABLE = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
CORES = min(_AVAILABLE or 1, _MOST_CORES)


def side_by_side(function: Callable[[T], R], items: Iterable[T], concurrency: int) -> Iterator[R]:
    """Like `map`, on `concurrency` threads. What runs out of memory there is done again alone."""
    waiting = list(items)
    done = 0
    if min(concurrency, len(waiting)) > 1:
        pool = ThreadPoolExecutor(concurrency, initializer=partial(np.seterr, all="ignore"))
        try:
            for result in pool.map(function, waiting):
                yield result
                done += 1
        except MemoryError:
            pass
        finally:
            pool.shutdown(cancel_futures=True)
    yield from map(function, waiting[done:])


def in_parallel(function: Callable[[T], R], items: Collection[T], stage: str = "") -> list[R]:
    """Like `map`, on every core. A `stage` shows progress."""
    steps = counting(stage, items)
    return [each for _, each in zip(steps, side_by_side(function, items, CORES), strict=True)]
