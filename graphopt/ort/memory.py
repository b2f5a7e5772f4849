"""Keeps the worker from exhausting the machine. Only Linux offers a limit that fits."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def limit_memory(on: bool) -> None:
    """Cap allocations at half of the machine. GPU drivers reserve far more than they use."""
    if sys.platform == "linux":
        import resource

        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        half = _machine_bytes() // 2
        capped = half if ceiling == resource.RLIM_INFINITY else min(half, ceiling)
        resource.setrlimit(resource.RLIMIT_DATA, (capped if on else ceiling, ceiling))


def return_freed_memory() -> None:
    """glibc keeps what one model freed, and the next model's peak would come on top of it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@cache
def _machine_bytes() -> int:
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            sizes.append(int(Path(file).read_text()))
    return min(sizes)
