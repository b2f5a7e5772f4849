"""Where the command line prints: results on standard output, and all else on standard error."""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from graphopt.report.text import printable

if TYPE_CHECKING:
    from rich.console import Console

_LOG_WIDTH = 120
_SECONDS_BETWEEN_LINES, _LEAST_ESTIMATE = 5, 3

log = logging.getLogger("graphopt")


def console(*, stderr: bool = False) -> "Console":
    """Plain text, unless it is a terminal and NO_COLOR is unset. No text is read as markup."""
    from rich.console import Console

    interactive = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        force_terminal=interactive and not os.environ.get("NO_COLOR"),
        width=None if interactive else _LOG_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
    )


def print_json(content: Mapping[str, object]) -> None:
    from graphopt.report.data import SCHEMA_VERSION

    print(json.dumps({"schema_version": SCHEMA_VERSION, **content}, indent=1))


def complain(message: str) -> None:
    print(f"graphopt: {printable(message)}", file=sys.stderr)


@contextmanager
def progress(*, quiet: bool) -> Iterator[None]:
    """Show what the engine is doing: one moving line on a terminal, plain lines in a log.

    Whatever plugins print meanwhile goes to standard error too.
    """
    from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn

    screen = console(stderr=True)
    with redirect_stdout(sys.stderr):
        if quiet or log.level == logging.DEBUG:
            yield
        elif screen.is_terminal and not screen.is_dumb_terminal:
            text = TextColumn("{task.description}", markup=False)
            bar = Progress(
                SpinnerColumn(),
                text,
                BarColumn(),
                TaskProgressColumn(),
                console=screen,
                transient=True,
            )

            def show(line: str, done: int, total: int | None) -> None:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(printable(line), completed=done, total=total or None)

            with bar, _logging(logging.INFO, show):
                yield
        else:
            with _logging(logging.INFO, _LogLines()):
                yield


class _LogLines:
    """Each stage gets a line. How far it has come is said only now and then."""

    def __init__(self) -> None:
        self._printed = time.monotonic()

    def __call__(self, line: str, done: int, total: int | None) -> None:
        is_due = time.monotonic() - self._printed >= _SECONDS_BETWEEN_LINES
        if total is None or (is_due and (done or not total)):
            complain(line)
            self._printed = time.monotonic()


@contextmanager
def show_debug_log(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    with _logging(logging.DEBUG, lambda line, *_: print(line, file=sys.stderr)):
        yield


class _Forward(logging.Handler):
    def __init__(self, show: Callable[[str, int, int | None], None]) -> None:
        super().__init__()
        self._show = show
        self._starts: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        stage, (done, total) = self.format(record), getattr(record, "progress", (0, None))
        if not total:
            self._show(stage, done, total)
            return
        if not done:
            self._starts[stage] = record.created
        spent = record.created - self._starts.setdefault(stage, record.created)
        left = spent / max(done, 1) * (total - done)
        estimate = f", about {left:.0f} s left" * (left >= _LEAST_ESTIMATE)
        self._show(f"{stage}: {done} of {total}{estimate}", done, total)


@contextmanager
def _logging(level: int, show: Callable[[str, int, int | None], None]) -> Iterator[None]:
    handler, earlier_level = _Forward(show), log.level
    log.addHandler(handler)
    log.setLevel(level)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(earlier_level)
