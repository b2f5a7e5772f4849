"""Results that are kept between runs. Nothing depends on them, so no failure here is an error."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import platformdirs

from graphopt.base.errors import InputError
from graphopt.base.units import parse_size
from graphopt.files import atomic

R = TypeVar("R")

_DEFAULT_SIZE = "4GB"
# Counting small entries as this large keeps their number such that listing them is quick.
_LEAST_ENTRY_BYTES = 64 << 10
_SHARE_AFTER_EVICTION = 0.9
_ENTRIES = "[0-9a-f]" * 64 + "*"


class Cache:
    """A file for each key. Those that were used longest ago make room for new ones."""

    def __init__(self) -> None:
        self.folder = Path(
            os.environ.get("GRAPHOPT_CACHE") or platformdirs.user_cache_dir("graphopt", False),
            "fitted",
        )
        setting = os.environ.get("GRAPHOPT_CACHE_SIZE") or _DEFAULT_SIZE
        try:
            self.size = parse_size(setting)
        except InputError:
            remedy = "set it to a size, as in 10GB, or to 0 for no cache"
            raise InputError(f"GRAPHOPT_CACHE_SIZE is {setting!r}; {remedy}") from None
        self._room = 0

    def get(self, key: bytes, load: Callable[[BinaryIO], R]) -> R | None:
        """What `load` makes of the entry, if that is there and whole."""
        path, total = self.folder / key.hex(), hashlib.sha256(key)
        with suppress(OSError), path.open("rb") as file:
            if file.read(total.digest_size) == hashlib.file_digest(file, lambda: total).digest():
                with suppress(OSError):
                    path.touch()
                file.seek(total.digest_size)
                return load(file)
        return None

    def put(self, key: bytes, parts: Sequence[memoryview]) -> None:
        path, total = self.folder / key.hex(), hashlib.sha256(key)
        needed = max(total.digest_size + sum(part.nbytes for part in parts), _LEAST_ENTRY_BYTES)
        with suppress(OSError), atomic.draft_for(path) as draft:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if needed > self._room and needed <= self.size * _SHARE_AFTER_EVICTION:
                self._evict(needed)
            if needed <= self._room:
                self._room -= needed
                for part in parts:
                    total.update(part)
                with draft.open("xb") as file:
                    file.writelines([total.digest(), *parts])
                draft.replace(path)

    def _evict(self, needed: int) -> None:
        entries = {path: path.stat() for path in self.folder.glob(_ENTRIES)}
        sizes = {path: max(each.st_size, _LEAST_ENTRY_BYTES) for path, each in entries.items()}
        used = sum(sizes.values())
        for path in sorted(entries, key=lambda path: entries[path].st_mtime_ns):
            if used + needed <= self.size * _SHARE_AFTER_EVICTION:
                break
            path.unlink(missing_ok=True)
            used -= sizes[path]
        self._room = self.size - used
