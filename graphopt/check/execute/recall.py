"""Results of earlier runs, found by the content of all that they follow from."""

import hashlib
import pickle
import platform
import sys
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, TypeVar, cast

import numpy as np

from graphopt.base.installation import versions
from graphopt.files.cache import Cache
from graphopt.ort.arrays import Mapped, Stored, fetch, size_of
from graphopt.ort.threads import CORES, in_parallel

R = TypeVar("R")

_PROTOCOL = pickle.HIGHEST_PROTOCOL
_PIECE_BYTES = 8 << 20


class Recall:
    """`setting` is whatever else decides the numbers that runs give. `store` files an array."""

    def __init__(self, setting: object, store: Callable[[Any], Stored], *, is_on: bool) -> None:
        self._cache, self._setting, self._store = Cache(), setting, store
        self.is_on = is_on and self._cache.size > 0
        self._places: dict[tuple[str, int, int], bytes] = {}

    def __call__(
        self,
        causes: object,
        compute: Callable[[], R],
        is_lasting: Callable[[R], object] = lambda _: True,
    ) -> R:
        if (found := self.get(causes)) is None and is_lasting(found := compute()):
            self.keep(causes, found)
        return cast(R, found)

    def get(self, causes: object) -> Any:
        if not self.is_on:
            return None
        key = self.digest((self._machine, causes))
        return self._cache.get(key, lambda file: _Restoring(file, self._store).load())

    def keep(self, causes: object, result: object) -> None:
        """Arrays that lie in the files of this run come back in those of the later one."""
        if self.is_on:
            parts: list[memoryview] = []
            file = SimpleNamespace(write=lambda part: parts.append(pickle.PickleBuffer(part).raw()))
            _Replacing(file, lambda it: fetch(it) if isinstance(it, Mapped) else None).dump(result)
            self._cache.put(self.digest((self._machine, causes)), parts)

    def digest(self, content: object, stand_in: Callable[[object], object] | None = None) -> bytes:
        """The same in every run. `stand_in` may answer with what to hash in place of a part.

        It serves only as a key, so without a cache no weight is read for it.
        """

        def by_content(item: object) -> object:
            if isinstance(item, Mapped):
                return (
                    self._of_place(item.path, item.offset, size_of(item)),
                    str(item.dtype),
                    item.shape,
                )
            return stand_in and stand_in(item)

        return digest(content, by_content) if self.is_on else b""

    def digest_of_files(self, files: Iterable[Path]) -> bytes:
        return self.digest(
            [Mapped(str(it), 0, np.dtype(np.uint8), (it.stat().st_size,)) for it in files]
        )

    def _of_place(self, path: str, offset: int, length: int) -> bytes:
        """In pieces, which spreads the work over the cores, and takes no memory."""

        def of_piece(start: int) -> bytes:
            count = min(_PIECE_BYTES, length - start)
            return hashlib.sha256(
                np.fromfile(path, np.uint8, count, offset=offset + start).data
            ).digest()

        if (place := (path, offset, length)) not in self._places:
            self._places[place] = b"".join(in_parallel(of_piece, range(0, length, _PIECE_BYTES)))
        return self._places[place]

    @cached_property
    def _machine(self) -> bytes:
        """Kernels round differently with other instructions and other numbers of threads."""
        cpu = platform.machine(), np.show_config("dicts")["SIMD Extensions"], CORES
        return digest((cpu, versions(), code_of(__name__), self._setting))


class _Replacing(pickle.Pickler):
    def __init__(self, file: Any, stand_in: Callable[[object], object]) -> None:
        super().__init__(file, _PROTOCOL)
        self._stand_in = stand_in

    def persistent_id(self, item: object) -> object:
        return self._stand_in(item)


class _Restoring(pickle.Unpickler):
    def __init__(self, file: BinaryIO, store: Callable[[Any], Stored]) -> None:
        super().__init__(file)
        self._store = store

    def persistent_load(self, array: object) -> Stored:
        return self._store(array)


def digest(content: object, stand_in: Callable[[object], object] | None = None) -> bytes:
    """Tells equal jobs from different ones, so that each is done once."""
    total = hashlib.sha256()
    file = SimpleNamespace(write=total.update)
    pickler = _Replacing(file, stand_in) if stand_in else pickle.Pickler(file, _PROTOCOL)
    pickler.fast = True  # Equal objects then give equal bytes, whichever parts they share.
    pickler.dump(content)
    return total.digest()


@cache
def code_of(module: str) -> bytes:
    """A digest of the source of the package that `module` is in, or of the lone file."""
    top = Path(str(sys.modules[module.partition(".")[0]].__file__))
    files = sorted(top.parent.rglob("*.py")) if top.stem == "__init__" else [top]
    return digest([file.read_bytes() for file in files])
