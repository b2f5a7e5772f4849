"""Where checks run: a provider, the worker, and a scratch folder."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ParamSpec, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.options import StrPath
from graphopt.base.progress import report
from graphopt.check.claim import Side
from graphopt.check.definitions import Definition, Definitions
from graphopt.check.execute.jobs import Setup
from graphopt.check.execute.recall import Recall
from graphopt.files import atomic, walk
from graphopt.files.formats import read_outline
from graphopt.files.scratch import Scratch
from graphopt.files.tensors import FileTensor
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import nested
from graphopt.ort.arrays import INLINE_BYTES, Feeds, Mapped, Stored, is_narrow, store
from graphopt.ort.jobs import run_each
from graphopt.ort.libraries import usable_libraries
from graphopt.ort.providers import choose_provider, device_of
from graphopt.ort.session import Backend, Program
from graphopt.ort.threads import CORES
from graphopt.ort.worker import WORKER, OutOfMemory, Worker, WorkerCrash, WorkerError, WorkerTimeout

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_BASE_SECONDS, _LEAST_SECONDS = 40.0, 4.0
_SECONDS_PER_MEGABYTE = 2.0
_MOST_TIMEOUTS = 3
# Each concurrent run holds inner values of its own.
_LIGHT_BYTES, _MOST_CONCURRENT_BYTES, _MOST_CONCURRENT = 1 << 20, 400 << 20, 2
_NODES_FOR_A_SPARE = 200


class Context:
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
        # What a library of operators computes, its path does not say.
        self.recall = Recall((self.provider, self.device), self.store, is_on=not self.libraries)
        self.arrays = self.scratch.file(".bin")
        self._seconds, self._weight_seconds = base_seconds(), 0.0
        self._outlines: dict[Path, bytes] = {}
        self._spare: Worker | None = None

    def outline(self, path: Path) -> onnx.ModelProto:
        """A new copy of the model in the file, its weights left there. Each file is read once."""
        if path not in self._outlines:
            model = read_outline(path)
            for node in (node for body in walk.body_protos(model) for node in body.node):
                node.ClearField("metadata_props")  # Exporters' stack traces, which can be long.
            self._outlines[path] = model.SerializeToString()
        return onnx.load_model_from_string(self._outlines[path])

    def content_of(self, path: Path) -> bytes:
        """The model in the file with its external data, as a key for `recall`."""
        tensors = walk.tensor_protos(self.outline(path)) if self.recall.is_on else ()
        entries = (entry for tensor in tensors for entry in tensor.external_data)
        names = {path.name, *(entry.value for entry in entries if entry.key == "location")}
        return self.recall.digest_of_files(path.parent / name for name in sorted(names))

    def allow_time_for(self, side: Side) -> None:
        self._weight_seconds = _SECONDS_PER_MEGABYTE * weight_bytes(side.nodes) / 1e6

    @property
    def time_limit(self) -> float:
        """The seconds that one job may take."""
        return self._seconds + self._weight_seconds

    def backend_for(self, side: Side) -> Backend:
        """Small runs are mostly Python, for which threads would only take turns."""
        size = weight_bytes(side.nodes)
        if side.path is None:
            return self.backend(concurrency=CORES if size > INLINE_BYTES else 1)
        cores = CORES if size > _LIGHT_BYTES else 1
        return self.backend(
            threads=cores,
            concurrency=min(cores, _MOST_CONCURRENT) if size <= _MOST_CONCURRENT_BYTES else 1,
        )

    def backend(self, *, threads: int = 1, concurrency: int = 1) -> Backend:
        """A device takes one run at a time."""
        concurrency = concurrency if self.provider == "cpu" else 1
        return Backend(
            self.provider, threads=threads, concurrency=concurrency, libraries=self.libraries
        )

    def call(self, job: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self._time_limit() as seconds:
            return self._worker.call(seconds, job, *args, **kwargs)

    def run(
        self, program: Program, backend: Backend, feeds: Sequence[Feeds]
    ) -> list[list[Stored] | str]:
        return self.call(run_each, program, backend, feeds, self.arrays)

    @property
    def _worker(self) -> Worker:
        return self._spare if self._spare and WORKER.would_hold_up() else WORKER

    @contextmanager
    def with_spare_worker(self, graph: ir.Graph) -> Iterator[None]:
        """So that the passes do not wait for background checks, if it pays and there is room."""
        nodes = list(graph.all_nodes())
        has_room = self.provider == "cpu" and weight_bytes(nodes) <= _MOST_CONCURRENT_BYTES
        if has_room and CORES > 1 and len(nodes) >= _NODES_FOR_A_SPARE:
            self._spare = Worker("ONNX Runtime")
            self._spare.start()
        try:
            yield
        finally:
            if self._spare:
                self._spare.close()
            self._spare = None

    def last(self, job: Callable[[], Iterator[R]], slowness: float) -> R:
        """The last item of a long job, which has `slowness` times the time limit for each."""
        items: list[R] = []
        with self._time_limit() as seconds:
            self._worker.stream(seconds * slowness, job, items.append)
        return items[-1]

    def survive(
        self,
        job: Callable[[Setup, Sequence[T]], Iterator[R]],
        setup: Setup,
        items: Sequence[T],
        after_failure: Callable[[T, WorkerError], R],
        stage: str = "",
    ) -> list[R]:
        """The result of `job` for each item. A `stage` shows progress.

        `after_failure` answers for an item that crashes, hangs or exhausts the memory, or raises.
        """
        done: list[R] = []
        timeouts = 0

        def receive(result: R) -> None:
            done.append(result)
            report(stage, len(done), len(items))

        report(stage, 0, len(items))
        try:
            while len(done) < len(items):
                try:
                    with self._time_limit() as seconds:
                        rest = partial(job, setup, items[len(done) :])
                        self._worker.stream(seconds, rest, receive)
                except (WorkerCrash, WorkerTimeout, OutOfMemory) as error:
                    if (timeouts := timeouts + isinstance(error, WorkerTimeout)) > _MOST_TIMEOUTS:
                        raise
                    # With several runs at once, it is not known which of them failed.
                    if setup.backend.concurrency == 1 or len(done) + 1 == len(items):
                        receive(after_failure(items[len(done)], error))
                    setup = replace(setup, backend=replace(setup.backend, concurrency=1))
        except WorkerError as error:
            error.done = done
            raise
        return done

    @contextmanager
    def _time_limit(self) -> Iterator[float]:
        try:
            with atomic.explaining_failure(self.scratch.folder):
                yield self.time_limit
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
        if not is_plain(tensor.dtype) or tensor.dtype.bitwidth < 8:
            return self.store(tensor.numpy())
        filed = self._in_a_file(value, tensor)
        return Mapped(str(filed.path), filed.offset, filed.dtype.numpy(), filed.shape.numpy())

    def store_bytes(self, value: ir.Value, tensor: ir.TensorProtocol) -> Stored:
        """The same for a large weight as a model's file would hold it."""
        filed = self._in_a_file(value, tensor)
        return Mapped(str(filed.path), filed.offset, np.dtype(np.uint8), (filed.nbytes,))

    def align(self, value: ir.Value) -> None:
        """Copy a weight once, if it lies so in its file that each session would have to."""
        tensor = value.const_value
        if isinstance(tensor, FileTensor) and tensor.offset % tensor.dtype.numpy().itemsize:
            value.const_value = self.spilled(tensor)

    def spilled(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """A large `tensor` in a scratch file, where it takes no memory."""
        is_packed = tensor.dtype.bitwidth < 8
        stored = self.store(
            np.frombuffer(tensor.tobytes(), np.uint8) if is_packed else tensor.numpy()
        )
        if not isinstance(stored, Mapped):
            return tensor
        return FileTensor(
            stored.path, stored.offset, tensor.dtype, tensor.shape.numpy(), tensor.name
        )

    def _in_a_file(self, value: ir.Value, tensor: ir.TensorProtocol) -> FileTensor:
        filed = tensor if isinstance(tensor, FileTensor) else self.spilled(tensor)
        assert isinstance(filed, FileTensor)
        if type(tensor) is ir.Tensor and value.const_value is tensor:
            value.const_value = filed
        return filed


def is_plain(dtype: ir.DataType | None) -> bool:
    """Whether the type is one of real numbers, which can be drawn, stored and fed."""
    return dtype is not None and (dtype.numpy().kind in "fiub" or is_narrow(dtype.numpy()))


def weight_bytes(nodes: Sequence[ir.Node]) -> int:
    operands = {value for node in nested(nodes) for value in node.inputs if value}
    tensors = (value.const_value or constant_tensor(value) for value in operands)
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def base_seconds() -> float:
    setting = os.environ.get("GRAPHOPT_TIME_LIMIT")
    if not setting:
        return _BASE_SECONDS
    if not re.fullmatch("[1-9][0-9]{0,5}", setting):
        raise InputError(f"GRAPHOPT_TIME_LIMIT is {setting!r}; set it to whole seconds, as in 300")
    return float(setting)
