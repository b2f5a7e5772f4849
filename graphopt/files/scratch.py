"""A folder for the temporary files of a run."""

import itertools
import shutil
import tempfile
import weakref
from pathlib import Path

from graphopt.base.errors import InputError
from graphopt.files import atomic
from graphopt.files.text import is_unicode


class Scratch:
    """A temporary folder that goes when it is closed, or when nothing refers to it."""

    def __init__(self) -> None:
        if not is_unicode(parent := tempfile.gettempdir()):
            raise InputError(f"ONNX Runtime needs UTF-8 paths, and {parent} is not; change TMPDIR")
        with atomic.explaining_failure(Path(parent)):
            self.folder = Path(tempfile.mkdtemp(prefix="graphopt-"))
        atomic.FLEETING_FOLDERS.add(self.folder)
        self.close = weakref.finalize(self, _remove, self.folder)
        self._serial = itertools.count()

    def file(self, suffix: str) -> Path:
        return self.folder / f"{next(self._serial)}{suffix}"

    def discard(self, file: Path) -> None:
        """Remove `file`, and its external data."""
        for path in self.folder.glob(f"{file.name}*"):
            path.unlink()


def _remove(folder: Path) -> None:
    atomic.FLEETING_FOLDERS.discard(folder)
    shutil.rmtree(folder, ignore_errors=True)
