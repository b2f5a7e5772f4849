"""Writes files so that a reader, or whoever looks after a crash, finds the old one or the new."""

import errno
import os
import secrets
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from graphopt.base.errors import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

FLEETING_FOLDERS: set[Path] = set()
"""Folders that go when the run ends, so that nothing in them has to survive a power cut."""


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replace the file `path` in one step. Text is written as UTF-8."""
    target = Path(path)
    check_writable(target)
    with explaining_failure(target), draft_for(target) as draft:
        with open_draft(draft) as file:
            file.write(content.encode() if isinstance(content, str) else content)
        publish(draft, target)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Fail now, rather than after the work, if no file can be written at `path`."""
    target = Path(path)
    with explaining_failure(target):
        if target.is_dir():
            raise InputError(f"cannot write {target}: it is a folder; name a file in it")
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {target}: it is a device or a pipe; name a file")
        folder = next(parent for parent in target.absolute().parents if parent.exists())
        with draft_for(folder / target.name) as draft:
            draft.touch()


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a message for the user."""
    try:
        yield
    except OSError as error:
        remedy = "free some space" if error.errno in _NO_ROOM else "check the folder"
        remedy += ", or write elsewhere"
        if path.is_relative_to(tempfile.gettempdir()):
            remedy += " (TMPDIR moves temporary files)"
        raise InputError(f"cannot write {path}: {error.strerror or error}; {remedy}") from error


def unique_name(path: Path, suffix: str) -> Path:
    """A name beside `path` that no other run will pick, and that is not too long."""
    return path.with_name(f"{path.name[:50]}.{secrets.token_hex(6)}{suffix}")


@contextmanager
def draft_for(path: Path) -> Iterator[Path]:
    """The name for a draft of `path`. Unless published, the draft is removed afterwards."""
    draft = unique_name(path, ".tmp")
    try:
        yield draft
    finally:
        with uninterrupted(), suppress(OSError):
            draft.unlink()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until a few quick steps are done."""
    usual = signal.getsignal(signal.SIGINT)
    if usual is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if pressed.is_set():
            signal.raise_signal(signal.SIGINT)


@contextmanager
def open_draft(draft: Path) -> Iterator[BinaryIO]:
    """Create a draft, and its folder, and see its content onto the disk if it is to last."""
    draft.parent.mkdir(parents=True, exist_ok=True)
    with draft.open("xb") as file:
        yield file
        file.flush()
        if draft.parent not in FLEETING_FOLDERS:
            os.fsync(file.fileno())


def copy_to_draft(source: Path, draft: Path) -> None:
    with open_draft(draft):
        shutil.copyfile(source, draft)


def publish(draft: Path, path: Path) -> None:
    """Give a draft its name, and the permissions of the file that had that name."""
    with suppress(OSError):
        shutil.copymode(path, draft)
    draft.replace(path)


@contextmanager
def writing_alone(path: Path) -> Iterator[None]:
    """Wait for other writers of `path`. The lock goes when its process does."""
    lock = path.with_name(f"{path.name[:50]}.lock")
    with filelock.FileLock(lock):
        try:
            yield
        finally:
            with uninterrupted(), suppress(OSError):  # Windows removes it on release
                lock.unlink()
