"""The command line. Each command has a file, and imports what is heavy only when it runs."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from graphopt.base.errors import GraphoptError, InputError
from graphopt.base.installation import wheel_conflict
from graphopt.cli.app import app
from graphopt.cli.deferring import Deferring
from graphopt.cli.output import complain, show_debug_log

_INTERNAL_ERROR = 70
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # A cancelled job then clears away its temporary files, as it does after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Modules and graphs live until the end, so looking for garbage among them only costs time.
    gc.set_threshold(1_000_000)
    sys.meta_path.insert(0, Deferring())
    code = run(sys.argv[1:])
    gc.freeze()
    sys.exit(code)


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit code. Errors become one line on standard error."""
    debug = "--debug" in arguments
    try:
        with show_debug_log(debug):
            _dispatch([argument for argument in arguments if argument != "--debug"])
    except typer.Exit as stop:
        return stop.exit_code
    except KeyboardInterrupt:
        complain("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except Exception as error:
        return _explain(error, debug)
    return 0


def _dispatch(arguments: list[str]) -> None:
    if conflict := wheel_conflict():
        complain(f"warning: {conflict}")
    command = typer.main.get_command(app)
    with command.make_context("graphopt", arguments or ["--help"]) as context:
        command.invoke(context)
    sys.stdout.flush()


def _explain(error: Exception, debug: bool) -> int:
    if debug:
        sys.excepthook(type(error), error, error.__traceback__)
    if isinstance(error, GraphoptError):
        complain(f"error: {error}")
        return error.exit_code
    if usage := getattr(error, "format_message", None):
        command = getattr(getattr(error, "ctx", None), "command_path", "graphopt")
        complain(f"error: {usage().rstrip('.')}; see {command} --help")
        return InputError.exit_code
    if isinstance(error, MemoryError):
        complain("error: out of memory; free some, or use a larger machine")
    else:
        complain(f"internal error: {type(error).__name__}: {error}; --debug shows where")
    return _INTERNAL_ERROR
