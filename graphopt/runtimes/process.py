"""graphopt's side of a runtime's process."""

import os
import pickle
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from graphopt.base.errors import UncheckedError
from graphopt.ort.arrays import Feeds, fetch
from graphopt.runtimes import host
from graphopt.runtimes.runtime import Installation

_LONGEST_REASON = 300
# It leaves the current folder, and that of host.py, off the path of modules.
_BOOTSTRAP = (
    "import sys; del sys.path[0]; import runpy; runpy.run_path(sys.argv[1], {}, '__main__')"
)


class Missing(UncheckedError):
    """The runtime is not installed."""


class Failure(Exception):
    """The runtime refused a model or its inputs, or crashed on them."""

    def __init__(self, reason: str, kind: str = "") -> None:
        reason = " ".join(reason.split()) or kind
        half = _LONGEST_REASON // 2
        is_long = len(reason) > _LONGEST_REASON
        super().__init__(f"{reason[:half]} ... {reason[-half:]}" if is_long else reason)
        self.kind = kind


class RuntimeProcess:
    """To be used in a `with` statement. After a crash it starts again, with no model loaded.

    seconds: how long the runtime has for each request.
    settings: what the driver's `load` gets, besides the names of the outputs.
    """

    def __init__(self, installation: Installation, seconds: float, **settings: Any) -> None:
        self.installation, self.runtime = installation, installation.runtime
        self.seconds, self._settings = seconds, settings
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: set[str] = set()
        self.version = ""

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        process, self._process = self._process, None
        self._loaded.clear()
        if process is not None:
            process.kill()
            with suppress(OSError), process:
                pass

    def __str__(self) -> str:
        return f"{self.runtime.name} {self.version}".strip()

    @contextmanager
    def loading(self, path: Path, outputs: Sequence[str]) -> Iterator[Callable[[Feeds], Any]]:
        """A function that runs the model. It loads when that is first called."""
        try:
            yield partial(self.run, path, outputs)
        finally:
            if str(path) in self._loaded:
                self._loaded.remove(str(path))
                with suppress(Failure):
                    self._ask("unload", str(path))

    def load(self, path: Path, outputs: Sequence[str]) -> None:
        if self._process is None:
            self._start()
        if str(path) not in self._loaded:
            self._ask("load", str(path), {**self._settings, "outputs": list(outputs)})
            self._loaded.add(str(path))

    def run(self, path: Path, outputs: Sequence[str], feeds: Feeds) -> Any:
        self.load(path, outputs)
        return self._ask("run", str(path), {name: fetch(item) for name, item in feeds.items()})

    def time(self, path: Path, repeats: int, clock: str = "perf_counter") -> float:
        return float(self._ask("time", str(path), repeats, clock))

    def _start(self) -> None:
        name, python = self.runtime.name, self.installation.interpreter
        other = f"name the Python that has it, as in --runtime {name}=venv/bin/python"
        try:
            self._process = subprocess.Popen(
                [python, "-c", _BOOTSTRAP, host.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if os.environ.get("GRAPHOPT_WORKER_LOG") else subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        except OSError as error:
            raise Missing(f"cannot start {python}: {error.strerror}; {other}") from None
        try:
            self.version = self._ask("start", os.fspath(self.runtime.driver))
        except Failure as failure:
            self.__exit__()
            if failure.kind == ModuleNotFoundError.__name__:
                install = "" if self.installation.python else self.runtime.install
                remedy = f"run `{install}`" if install else "install it there"
                raise Missing(
                    f"{name} is not installed for {python} ({failure}); {remedy}, or {other}"
                ) from None
            raise UncheckedError(
                f"{name} does not start under {python}: {failure}; check that this is a Python "
                "with NumPy, and set GRAPHOPT_WORKER_LOG=1 to see what it prints"
            ) from None

    def _ask(self, method: str, *arguments: object) -> Any:
        process = self._process
        assert process is not None and process.stdin is not None and process.stdout is not None
        replies: list[Any] = []

        def exchange() -> None:
            with suppress(Exception):
                host.send((method, arguments), process.stdin)  # type: ignore[arg-type]
                replies.append(pickle.load(process.stdout))  # type: ignore[arg-type]

        # In a thread, since a child of a killed process may hold the pipe open.
        (waiter := threading.Thread(target=exchange, daemon=True)).start()
        waiter.join(self.seconds)
        if waiter.is_alive():
            self._process = None
            self._loaded.clear()
            process.kill()
            process.wait()
            raise UncheckedError(
                f"{self} gave no answer in {self.seconds:.0f} s; "
                "if it is only slow, raise that limit with GRAPHOPT_TIME_LIMIT"
            )
        if not replies:
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
            self.__exit__()
            raise Failure(f"it crashed (status {process.returncode})")
        result, failure = replies[0]
        if failure is not None:
            raise Failure(failure[1], failure[0])
        return result
