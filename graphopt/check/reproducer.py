"""The files with which a rejection can be replayed."""

import io
import re
import shlex
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphopt.base.options import StrPath
from graphopt.files import atomic
from graphopt.files.save import save

_INSTRUCTIONS = """\
{title} was rejected: {reason}

To see it again, in this folder:

    graphopt verify before.onnx after.onnx --inputs inputs.npz{flags}
"""


_REPLAY = "graphopt verify before.onnx after.onnx"
_FILES = "before.onnx before.onnx.data after.onnx after.onnx.data inputs.npz README.txt".split()


class Reproducers:
    """Writes a folder for each rejection, under `root` or else a new temporary folder."""

    def __init__(self, root: StrPath | None) -> None:
        self._root = None if root is None else Path(root)
        self._count = 0

    def write(
        self,
        title: str,
        reason: str,
        sides: tuple[onnx.ModelProto | ir.Model, onnx.ModelProto | ir.Model],
        inputs: Mapping[str, Any],
        flags: Sequence[str] = (),
    ) -> str:
        self._root = self._root or Path(tempfile.mkdtemp(prefix="graphopt-reproducers-"))
        self._count += 1
        folder = self._root / f"{self._count:03}-{re.sub(r'[^A-Za-z0-9_]+', '-', title)[:80]}"
        with atomic.explaining_failure(folder):
            folder.mkdir(parents=True, exist_ok=True)
        for name, side in zip(("before.onnx", "after.onnx"), sides, strict=True):
            if isinstance(side, ir.Model):
                save(side, folder / name)
            else:
                atomic.write_atomically(folder / name, side.SerializeToString())
        atomic.write_atomically(folder / "inputs.npz", archive(inputs))
        further = "".join(f" {shlex.quote(flag)}" for flag in flags)
        instructions = _INSTRUCTIONS.format(title=title, reason=reason, flags=further)
        atomic.write_atomically(folder / "README.txt", instructions)
        return str(folder)


def archive(inputs: Mapping[str, Any]) -> bytes:
    """An .npz without pickles or time stamps."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in _flattened(inputs):
            if isinstance(content, np.ndarray):
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                    np.save(file, content.astype(str) if content.dtype == object else content)
    return buffer.getvalue()


def _flattened(inputs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, content in inputs.items():
        if isinstance(content, list):
            items = [(f"{name}.{number}", item) for number, item in enumerate(content)]
            yield from items or [(name, np.zeros(0))]
        else:
            yield name, content


def clear_stale(root: StrPath, current: Collection[str | None]) -> None:
    """Remove the folders of other runs and of discarded attempts. Other files are left alone."""
    for note in Path(root).glob("[0-9][0-9][0-9]*-*/README.txt"):
        with suppress(OSError):
            if str(note.parent) not in current and _REPLAY.encode() in note.read_bytes():
                for name in _FILES:
                    (note.parent / name).unlink(missing_ok=True)
                note.parent.rmdir()
                Path(root).rmdir()
