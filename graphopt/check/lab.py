"""Where checks run: a provider, the worker, and a scratch folder."""

import os
import re
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.options import StrPath
from graphopt.check.definitions import Definition, Definitions
from graphopt.files import atomic
from graphopt.files.scratch import Scratch
from graphopt.files.tensors import FileTensor
from graphopt.ort.arrays import INLINE_BYTES, Mapped, Stored, store
from graphopt.ort.libraries import usable_libraries
from graphopt.ort.providers import choose_provider, device_of
from graphopt.ort.session import Backend
from graphopt.ort.worker import WORKER, WorkerTimeout

P = ParamSpec("P")
R = TypeVar("R")

_BASE_SECONDS, _LEAST_SECONDS = 40.0, 4.0
_SECONDS_PER_MEGABYTE = 2.0


class Lab:
    def __init__(
        self,
        provider: str,
        seed: int,
        definitions: Sequence[Definition] = (),
        custom_ops: Sequence[StrPath] = (),
    ) -> None:
        self.provider, self.provider_note = choose_provider(provider)
        self.device = device_of(self.provider)
        self.seed = seed
        self.libraries = usable_libraries(custom_ops)
        self.definitions = Definitions(definitions, self.provider)
        self.scratch = Scratch()
        self.arrays = self.scratch.file(".bin")
        self._seconds, self._weight_seconds = _base_seconds(), 0.0

    def allow_time_for(self, weight_bytes: int) -> None:
        self._weight_seconds = _SECONDS_PER_MEGABYTE * weight_bytes / 1e6

    def backend(self, *, threads: int = 1, lanes: int = 1) -> Backend:
        """A device takes one run at a time."""
        lanes = lanes if self.provider == "cpu" else 1
        return Backend(self.provider, threads=threads, lanes=lanes, libraries=self.libraries)

    def call(self, job: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            with atomic.explaining_failure(self.scratch.folder):
                return WORKER.call(self._seconds + self._weight_seconds, job, *args, **kwargs)
        except WorkerTimeout:
            # An endless loop is met again and again, and must not cost the full wait each time.
            self._seconds = max(self._seconds / 4, min(self._seconds, _LEAST_SECONDS))
            raise

    def store(self, content: object) -> Stored:
        with atomic.explaining_failure(self.scratch.folder):
            return store(content, self.arrays)

    def store_weight(self, value: ir.Value, tensor: ir.TensorProtocol) -> Stored:
        """Make a weight reachable for the worker. A large one leaves this process's memory."""
        if tensor.nbytes <= INLINE_BYTES:
            return tensor.numpy()
        if isinstance(tensor, FileTensor) and tensor.dtype.bitwidth >= 8:
            return Mapped(
                str(tensor.path), tensor.offset, tensor.dtype.numpy(), tensor.shape.numpy()
            )
        stored: Mapped = self.store(tensor.numpy())
        if type(tensor) is ir.Tensor and value.const_value is tensor and tensor.dtype.bitwidth >= 8:
            value.const_value = FileTensor(
                stored.path, stored.offset, tensor.dtype, stored.shape, tensor.name
            )
        return stored


def _base_seconds() -> float:
    setting = os.environ.get("GRAPHOPT_TIME_LIMIT")
    if not setting:
        return _BASE_SECONDS
    if not re.fullmatch("[1-9][0-9]{0,5}", setting):
        raise InputError(f"GRAPHOPT_TIME_LIMIT is {setting!r}; set it to whole seconds, as in 300")
    return float(setting)
