"""The worker's replies. Large arrays follow the pickle, so that neither side copies them."""

import pickle
from typing import IO, Any

_IN_BAND_BYTES = 64 << 10


def send_reply(pipe: IO[bytes], reply: object) -> None:
    large: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes > _IN_BAND_BYTES:
            large.append(buffer.raw())
        return not is_large

    content = pickle.dumps(reply, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_inside)
    pickle.dump((content, list(map(len, large))), pipe, pickle.HIGHEST_PROTOCOL)
    pipe.writelines(large)
    pipe.flush()


def receive_reply(pipe: Any) -> Any:
    import numpy as np  # The worker is started before anything heavy is loaded.

    content, lengths = pickle.load(pipe)
    buffers = [np.empty(length, np.uint8) for length in lengths]
    if list(map(pipe.readinto, buffers)) != lengths:
        raise EOFError
    return pickle.loads(content, buffers=buffers)
