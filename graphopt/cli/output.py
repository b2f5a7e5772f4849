"""Where the command line prints: results on standard output, and all else on standard error."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from graphopt.report.text import printable

if TYPE_CHECKING:
    from rich.console import Console

_LOG_WIDTH = 120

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
                bar.add_task(printable(line), completed=done, total=total)

            with bar, _logging(logging.INFO, show):
                yield
        else:
            with _logging(logging.INFO, _log_line):
                yield


def _log_line(line: str, done: int, total: int | None) -> None:
    if total is None or done == total:
        complain(line if total is None else f"{line}: {done} of {total}")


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

    def emit(self, record: logging.LogRecord) -> None:
        self._show(self.format(record), *getattr(record, "progress", (0, None)))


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
