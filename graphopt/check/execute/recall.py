"""Results of earlier runs, found by the content of all that they follow from."""

import hashlib
import pickle
import platform
import sys
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np

from graphopt.base.installation import versions
from graphopt.files.cache import Cache
from graphopt.ort.arrays import Mapped, fetch
from graphopt.ort.threads import CORES

R = TypeVar("R")

_PROTOCOL = pickle.HIGHEST_PROTOCOL


class Recall:
    """`setting` is whatever else decides the numbers that runs give."""

    def __init__(self, setting: object, *, is_on: bool) -> None:
        self._cache, self._setting = Cache(), setting
        self._is_on = is_on and self._cache.size > 0
        self._arrays: dict[Mapped, bytes] = {}

    def __call__(self, causes: object, compute: Callable[[], R]) -> R:
        if (found := self.get(causes)) is None:
            self.keep(causes, found := compute())
        return cast(R, found)

    def get(self, causes: object) -> Any:
        return self._cache.get(self.digest((self._machine, causes))) if self._is_on else None

    def keep(self, causes: object, result: object) -> None:
        if self._is_on:
            self._cache.put(self.digest((self._machine, causes)), result)

    def digest(self, content: object, stand_in: Callable[[object], object] | None = None) -> bytes:
        """The same in every run. `stand_in` may answer with what to hash in place of a part.

        It serves only as a key, so without a cache no weight is read for it.
        """
        if not self._is_on:
            return b""

        def by_content(item: object) -> object:
            if not isinstance(item, Mapped):
                return stand_in and stand_in(item)
            if item not in self._arrays:
                self._arrays[item] = digest(fetch(item))
            return self._arrays[item]

        return digest(content, by_content)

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
