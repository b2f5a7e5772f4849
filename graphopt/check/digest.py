"""Telling equal jobs from different ones, so that each is done once."""

import hashlib
import pickle


def digest(content: object) -> bytes:
    pickler = pickle.Pickler(sink := _Hasher(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # Equal objects then give equal bytes, whichever parts they share.
    pickler.dump(content)
    return sink.hash.digest()


class _Hasher:
    def __init__(self) -> None:
        self.hash = hashlib.blake2b()

    def write(self, data: bytes) -> None:
        self.hash.update(data)
