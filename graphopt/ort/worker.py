"""A process that runs functions for this one, so that a crash or a hang in them is survived."""

import atexit
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

from graphopt.ort.pipe import receive_reply

P = ParamSpec("P")
R = TypeVar("R")

# Started as a program rather than by multiprocessing, so that callers need no `__main__` guard.
_BOOTSTRAP = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from graphopt.ort.server import serve; serve()"
)
_WATCH_SECONDS = 0.25
# Huge pages spare the kernel most of its page faults on large tensors.
_DEFAULTS = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc then reuses freed tensors, where it would have the kernel clear new pages for each.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class WorkerError(Exception):
    """The job crashed, ran out of time or of memory, or met a fault of the device."""

    done: Sequence[Any] = ()
    """What the job had yielded until then."""


class WorkerCrash(WorkerError):
    """The process died."""


class WorkerTimeout(WorkerError):
    """The job ran out of time."""


class OutOfMemory(WorkerError):
    """The job asked for more memory than the worker may have."""


class Worker:
    """Starts on demand, and again after a crash. Jobs must not count on what earlier ones left.

    `name` is what its errors call the process.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._process: subprocess.Popen[bytes] | None = None
        self._parent = os.getpid()
        self._lock = threading.RLock()
        self._deadline = math.inf
        self._thread = threading.local()
        self._serving: object = None
        self._dismissed: set[object] = set()
        atexit.register(self.stop)

    def start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._parent != os.getpid():
                self._process, self._parent = None, os.getpid()
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOTSTRAP],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=None if os.environ.get("GRAPHOPT_WORKER_LOG") else subprocess.DEVNULL,
                    env=_DEFAULTS | os.environ | _ENVIRONMENT,
                )
                _send(self._process, [os.path.abspath(entry) for entry in sys.path])  # noqa: PTH100
                threading.Thread(target=self._watch, args=[self._process], daemon=True).start()
            return self._process

    def call(self, seconds: float, job: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run `job` in the worker. Exceptions that it raises are raised here."""
        results: list[R] = []
        self._exchange(seconds, results.append, (job, args, kwargs))
        return results[0]

    def stream(
        self, seconds: float, job: Callable[[], Iterator[R]], receive: Callable[[R], None]
    ) -> None:
        """Like `call`, for a generator. It has `seconds` for each of its items."""
        self._exchange(seconds, receive, (job, (), {}))

    def _exchange(self, seconds: float, receive: Callable[[Any], None], request: object) -> None:
        with self._lock:
            self._refuse_dismissed()
            process = self.start()
            self._deadline = time.monotonic() + seconds
            self._serving = self._team
            try:
                _send(process, request)
                assert process.stdout is not None
                while isinstance(reply := receive_reply(process.stdout), tuple):
                    self._deadline = time.monotonic() + seconds
                    receive(*reply)
            except (EOFError, OSError, pickle.UnpicklingError):
                self.stop()
                self._refuse_dismissed()
                if time.monotonic() >= self._deadline:
                    limit = f"{seconds:.0f} s, a limit that GRAPHOPT_TIME_LIMIT raises"
                    raise WorkerTimeout(f"{self._name} took more than {limit}") from None
                self.start()  # It loads while the caller deals with the crash.
                raise WorkerCrash(f"{self._name} crashed (status {process.returncode})") from None
            except BaseException:
                self.stop()
                raise
            finally:
                self._deadline, self._serving = math.inf, None
            if isinstance(reply, MemoryError | WorkerError):
                self.stop()  # A device that has failed once stays unusable in that process.
        if isinstance(reply, MemoryError):
            raise OutOfMemory("the check ran out of memory")
        if reply is not None:
            raise reply

    def enlist(self, team: object) -> None:
        """Make the calling thread one of those that are dismissed as `team`."""
        self._thread.team = team

    def serves(self, team: object) -> bool:
        return self._serving is team

    def would_hold_up(self) -> bool:
        """Whether the calling thread, which is of no team, would have to wait for one."""
        return self._team is None and self._serving is not None

    @contextmanager
    def dismissing(self, team: object) -> Iterator[None]:
        """For this block, each job of `team` ends in `CancelledError`, a running one too."""
        self._dismissed.add(team)
        try:
            yield
        finally:
            self._dismissed.discard(team)

    @property
    def _team(self) -> object:
        return getattr(self._thread, "team", None)

    def _refuse_dismissed(self) -> None:
        if self._team in self._dismissed:
            raise CancelledError

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None and self._parent == os.getpid():
            process.kill()
            with suppress(OSError), process:
                pass

    def close(self) -> None:
        self.stop()
        atexit.unregister(self.stop)

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        while self._process is process:
            if time.monotonic() >= self._deadline or self._serving in self._dismissed:
                process.kill()
            time.sleep(_WATCH_SECONDS)


def _send(process: subprocess.Popen[bytes], message: Any) -> None:
    assert process.stdin is not None
    pickle.dump(message, process.stdin, pickle.HIGHEST_PROTOCOL)
    process.stdin.flush()


WORKER = Worker("ONNX Runtime")
