"""The command lines of the optimizers under test, and a place for what they write."""

import contextlib
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import peers

TOOLS = ["graphopt", *peers.PEERS]


def graphopt_command(
    source: Path, output: Path, *flags: object, program: Path | None = None
) -> list[object]:
    program = program or Path(sysconfig.get_path("scripts"), "graphopt")
    return [program, "optimize", source, "-o", output, *flags]


def peer_command(tool: str, source: Path, output: Path) -> list[object]:
    return [sys.executable, "-P", peers.__file__, tool, source, output]


@contextlib.contextmanager
def output_folder(kept: Path | None) -> Iterator[Path]:
    """The folder `kept`, or else one that lasts for this block."""
    if kept:
        kept.mkdir(parents=True, exist_ok=True)
        yield kept
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)


def integers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]
