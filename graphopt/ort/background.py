"""Threads that wait on the worker, so that this process can go on meanwhile."""

import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Self, TypeVar

from graphopt.ort.worker import WORKER

T = TypeVar("T")

# The worker stands idle for as long as the thread that serves it waits for the interpreter.
_SWITCH_SECONDS = 2e-4
# One reads the results of its job and plans the next, while the other's job runs.
_THREADS = 2
_POLL_SECONDS = 0.005


class Background:
    """Runs tasks. On leaving its `with` statement, those that are not done are given up."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "graphopt", partial(WORKER.enlist, self))
        self._usual_switch = sys.getswitchinterval()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        return self._pool.submit(task)

    def start(self, task: Callable[[], T]) -> Future[T]:
        """Like `submit`, but leave it the interpreter until it has given the worker a job."""
        future = self.submit(task)
        while not (WORKER.serves(self) or wait([future], _POLL_SECONDS).done):
            pass
        return future

    def __enter__(self) -> Self:
        sys.setswitchinterval(min(self._usual_switch, _SWITCH_SECONDS))
        return self

    def __exit__(self, *_: object) -> None:
        sys.setswitchinterval(self._usual_switch)
        with WORKER.dismissing(self):
            self._pool.shutdown(cancel_futures=True)


def done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future
