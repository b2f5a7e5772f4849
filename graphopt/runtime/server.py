"""The worker's side of the pipe."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback

import numpy as np

from graphopt.runtime.devices import onnxruntime


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # ONNX Runtime prints to standard output, which must not reach the pipe.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    np.seterr(all="ignore")
    onnxruntime()
    while True:
        try:
            job, args, kwargs = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = pickle.dumps((None, job(*args, **kwargs)), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            error.add_note(traceback.format_exc())
            reply = pickle.dumps((error, None))
        replies.write(reply)
        replies.flush()
        del job, args, kwargs, reply


def _exit_with_parent(parent: int) -> None:
    """A job that never ends would otherwise outlive a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
