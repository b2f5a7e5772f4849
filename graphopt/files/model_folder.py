"""A folder of models and their companions: what it holds, and replacing one in a single step."""

import ctypes
import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from graphopt.base.errors import InputError
from graphopt.files import atomic
from graphopt.files.folders import files_below, is_litter

MANIFEST = ".graphopt"
"""Lists what graphopt wrote in a folder, which is all that a later run may remove."""

_HERE, _EXCHANGE = -100, 2  # AT_FDCWD, and both Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP


def is_folder(source: object) -> bool:
    # pathlib raises on a folder that is closed to us.
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)  # noqa: PTH112


def contents(folder: Path) -> dict[str, Path]:
    """The files in `folder` and below, by their names in it."""
    found = {}
    for path in sorted(files_below(folder)):
        name = path.relative_to(folder)
        if any(part.endswith(".reproducers") for part in name.parts[:-1]):
            continue
        if not (os.access(path, os.R_OK) and path.is_file()):
            raise InputError(
                f"cannot read {path}: it is a broken link, closed to you or no file; "
                "download it again, or remove it"
            )
        found[name.as_posix()] = path
    return found


def models_in(folder: Path) -> dict[str, Path]:
    files = contents(folder).items()
    if not (models := {name: path for name, path in files if path.suffix.lower() == ".onnx"}):
        raise InputError(
            f"{folder}: the folder holds no .onnx file; export the model to ONNX first, as with "
            "`optimum-cli export onnx`"
        )
    return models


def check_folder_destination(source: Path, target: Path, beside: Sequence[Path] = ()) -> None:
    """Fail now if `target` cannot take the result of `source`, with `beside` kept out of it."""
    place = target.resolve()
    if place.is_relative_to(source.resolve()):
        raise InputError(f"cannot write {target}: it is inside the input {source}; write elsewhere")
    if any(path.resolve().is_relative_to(place) for path in (source, *files_below(source))):
        raise InputError(f"cannot write {target}: the input is read from there; write elsewhere")
    for path in beside:
        if any(path.resolve().is_relative_to(each) for each in (place, source.resolve())):
            raise InputError(f"cannot write {path} inside a model's folder; put it beside that")
    if target.suffix.lower() == ".onnx" or (place.exists() and not place.is_dir()):
        raise InputError(f"cannot write {target}: the result of a folder is a folder; name one")
    if os.path.ismount(place) or Path.cwd().is_relative_to(place):
        raise InputError(
            f"cannot write {target}: a mount point or the working folder cannot be replaced; "
            "name a folder in it"
        )
    atomic.check_writable(atomic.unique_name(place, ".tmp"))
    _require_own(target)


def _require_own(folder: Path) -> None:
    own = {MANIFEST}
    with suppress(OSError, ValueError, TypeError, KeyError):
        own.update(json.loads((folder / MANIFEST).read_bytes())["files"])
    if foreign := [name for name in _entries(folder) if name not in own]:
        raise InputError(
            f"cannot write {folder}: it holds {foreign[0]}, which graphopt did not write and "
            "would remove; move that away, or name a new folder"
        )


def _entries(folder: Path) -> list[str]:
    """Hidden files too, and links as they are."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    names = (path.relative_to(folder) for path in paths)
    return sorted(name.as_posix() for name in names if not any(map(is_litter, name.parts)))


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """An empty draft to fill. If that goes well, it takes the place of `target`."""
    place = target.resolve()
    draft = atomic.unique_name(place, ".tmp")
    try:
        with atomic.explaining_failure(target):
            draft.mkdir(parents=True)
            yield draft
            manifest = json.dumps({"files": _entries(draft)}, indent=1)
            atomic.write_atomically(draft / MANIFEST, manifest + "\n")
            with atomic.writing_alone(place), atomic.uninterrupted():
                _require_own(target)
                _publish(draft, place)
    finally:
        with atomic.uninterrupted():
            shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path, place: Path) -> None:
    """Afterwards, `draft` is what was at `place`."""
    if not place.exists():
        draft.rename(place)
        return
    shutil.copymode(place, draft)
    if _exchanged(draft, place):
        return
    earlier = place.rename(atomic.unique_name(place, ".old"))
    try:
        draft.rename(place)
    except OSError:
        earlier.rename(place)
        raise
    earlier.rename(draft)


def _exchanged(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    a, b = os.fsencode(first), os.fsencode(second)
    with suppress(AttributeError):
        if sys.platform == "linux":
            return not ctypes.CDLL(None).renameat2(_HERE, a, _HERE, b, _EXCHANGE)
        if sys.platform == "darwin":
            return not ctypes.CDLL(None).renamex_np(a, b, _EXCHANGE)
    return False
