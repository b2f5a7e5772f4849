"""The program that serves a driver, under any Python from 3.8 that has NumPy.

It cannot import graphopt. Each request is a method of `Host` with its arguments, and each reply is
the result and the failure, of which one is None.
"""

from __future__ import annotations

import os
import pickle
import runpy
import signal
import sys
import threading
import time
from types import SimpleNamespace
from typing import IO, Any

_NETWORK = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")


def send(message: object, pipe: IO[bytes]) -> None:
    """Arrays go as their bytes, since NumPy 1 cannot read the pickles of NumPy 2."""
    import numpy as np

    def portably(array: Any) -> tuple[Any, ...]:
        if array.dtype == object:
            return np.array, (array.tolist(), "O")
        return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))

    pickler = pickle.Pickler(pipe, 4)
    pickler.dispatch_table = {np.ndarray: portably}
    pickler.dump(message)
    pipe.flush()


class Host:
    def __init__(self) -> None:
        self._driver: dict[str, Any] = {}
        self._models: dict[str, Any] = {}
        self._latest: dict[str, Any] = {}

    def start(self, driver: str) -> str:
        self._driver = runpy.run_path(driver)
        return str(self._driver["version"]())

    def load(self, path: str, settings: dict[str, Any]) -> None:
        self._models[path] = self._driver["load"](path, SimpleNamespace(**settings))

    def run(self, path: str, feeds: dict[str, Any]) -> Any:
        self._latest[path] = feeds
        return self._models[path](feeds)

    def time(self, path: str, repeats: int, clock: str) -> float:
        """The seconds that one run takes on the latest inputs, by that function of `time`."""
        run, feeds, now = self._models[path], self._latest[path], getattr(time, clock)
        start = now()
        for _ in range(repeats):
            run(feeds)
        return float(now() - start) / repeats

    def unload(self, path: str) -> None:
        self._models.pop(path, None)
        self._latest.pop(path, None)


def _stay_offline(event: str, _: object) -> None:
    if event in _NETWORK:
        raise ConnectionRefusedError("graphopt lets no runtime open a connection")


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.addaudithook(_stay_offline)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    # Runtimes print to standard output, which must not reach the pipe.
    replies, host = os.fdopen(os.dup(1), "wb"), Host()
    os.dup2(2, 1)
    while True:
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply: tuple[Any, Any] = getattr(host, method)(*arguments), None
        except BaseException as error:  # Bindings of Rust raise a panic as one.
            reply = None, (type(error).__name__, str(error))
        send(reply, replies)


if __name__ == "__main__":
    serve()
