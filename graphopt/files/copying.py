"""Copying between open files, inside the kernel where it can."""

import os
import sys
from contextlib import suppress
from typing import BinaryIO

_CHUNK_BYTES = 1 << 20


def copy_bytes(source: BinaryIO, target: BinaryIO, count: int) -> None:
    """Append the next `count` bytes of `source` to `target`."""
    if sys.platform == "linux" and count > _CHUNK_BYTES:
        start, end, done = source.tell(), target.tell(), 0
        target.flush()
        # Whatever stops it, a full disk for one, is met again below.
        with suppress(OSError):
            files = source.fileno(), target.fileno()
            while step := os.copy_file_range(*files, count - done, start + done, end + done):
                done += step
        source.seek(start + done)
        target.seek(end + done)
        count -= done
    for start in range(0, count, _CHUNK_BYTES):
        target.write(source.read(min(_CHUNK_BYTES, count - start)))
