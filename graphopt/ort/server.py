"""The worker's side of the pipe."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator
from functools import partial
from typing import BinaryIO

import numpy as np

from graphopt.ort.devices import onnxruntime
from graphopt.ort.memory import return_freed_memory
from graphopt.ort.pipe import send_reply

_LARGE_JOB_SECONDS = 0.1


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # ONNX Runtime prints to standard output, which must not reach the pipe.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    np.seterr(all="ignore")
    # A thread that comes back from ONNX Runtime should not wait long for the interpreter.
    sys.setswitchinterval(2e-4)
    # The parent is still loading onnx, so this time is free.
    onnxruntime()
    while True:
        try:
            job, args, kwargs = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        started = time.monotonic()
        _do(partial(job, *args, **kwargs), replies)
        del job, args, kwargs
        if time.monotonic() - started > _LARGE_JOB_SECONDS:
            return_freed_memory()


def _do(job: Callable[[], object], replies: BinaryIO) -> None:
    """Send each result in a tuple, and then None or the exception."""

    send = partial(send_reply, replies)
    try:
        result = job()
        for item in result if isinstance(result, Generator) else [result]:
            send((item,))
    except Exception as error:
        error.add_note(traceback.format_exc())
        send(error)
    else:
        send(None)


def _exit_with_parent(parent: int) -> None:
    """A job that never ends would otherwise outlive a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
