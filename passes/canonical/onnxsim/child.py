"""Runs onnxsim in a child process, since it loads ONNX Runtime, prints, and can crash.

The child is this file. It is kept between rounds, because importing onnxsim takes seconds.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache

import onnx

# onnxsim would otherwise expand ConstantOfShape and Tile into tensors of any size.
_LARGEST_EXPANSION = "32KB"
_one_at_a_time = threading.Lock()


def simplify(model: onnx.ModelProto, skip: list[str]) -> onnx.ModelProto:
    request = model.SerializeToString(), skip
    with _one_at_a_time:
        child = _child()
        assert child.stdin is not None and child.stdout is not None
        try:
            pickle.dump(request, child.stdin)
            child.stdin.flush()
            answer = pickle.load(child.stdout)
        except BaseException as error:
            _stop(child)
            if isinstance(error, OSError | EOFError):
                raise RuntimeError(f"onnxsim crashed with status {child.returncode}") from None
            raise
    if isinstance(answer, str):
        raise RuntimeError(answer)
    return onnx.load_model_from_string(answer)


@cache
def _child() -> "subprocess.Popen[bytes]":
    child = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
    )
    atexit.register(_stop, child)
    return child


def _stop(child: "subprocess.Popen[bytes]") -> None:
    _child.cache_clear()
    with suppress(OSError), child:
        child.kill()


def _serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), answers)
        answers.flush()


def _answer(model: bytes, skip: list[str]) -> bytes | str:
    """The simplified model, or what went wrong."""
    try:
        import onnxsim

        result, _ = onnxsim.simplify(
            onnx.ModelProto.FromString(model),
            certify=False,
            skipped_optimizers=skip,
            tensor_size_threshold=_LARGEST_EXPANSION,
        )
        return bytes(result.SerializeToString())
    except Exception as error:
        return f"onnxsim failed: {error}"


if __name__ == "__main__":
    _serve()
