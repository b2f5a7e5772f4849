"""Plain runs, as jobs for the worker."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphopt.ort.arrays import Feeds, Stored, store
from graphopt.ort.memory import return_freed_memory
from graphopt.ort.session import Backend, Program, RunError, Session

_open: dict[int, Session] = {}


def run_each(
    program: Program, backend: Backend, feeds: Sequence[Feeds], scratch: Path
) -> list[list[Stored] | str]:
    """The outputs for each of `feeds`, or why the program fails on them."""
    session = Session(program, backend)

    def run(given: Feeds) -> list[Stored] | str:
        try:
            return [store(output, scratch) for output in session.run(program.named(given))]
        except RunError as error:
            return str(error)

    return list(map(run, feeds))


def keep_open(key: int, program: Program, backend: Backend) -> Session:
    """The session that is kept under `key` until `close`."""
    if key not in _open:
        _open[key] = Session(program, backend)
    return _open[key]


def run_open(key: int, program: Program, backend: Backend, feeds: Feeds) -> list[Any]:
    session = keep_open(key, program, backend)
    session.rewind()
    return session.run(feeds)


def close(key: int) -> None:
    _open.pop(key, None)
    return_freed_memory()
