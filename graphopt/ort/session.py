"""Running a model in ONNX Runtime."""

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from graphopt.ort import narrow
from graphopt.ort.arrays import Feeds, Mapped, Stored, fetch, fetch_all
from graphopt.ort.devices import is_device_fault, onnxruntime, select_provider
from graphopt.ort.memory import limit_memory
from graphopt.ort.worker import WorkerError

_EXHAUSTED = re.compile(r"bad_alloc|Failed to allocate|out of memory", re.IGNORECASE)
_SOURCE_PLACE = re.compile(r"\[ONNXRuntimeError\] : \d+ : |\S+\.(?:cc|cpp|h):\d+ (?:.*?\) |\w+ )?")

_KEPT_SESSIONS = 8

_opened: set[str] = set()
_kept: dict["_Loaded", Any] = {}


class RunError(Exception):
    """ONNX Runtime refused a model, or the inputs that it was given."""


class LoadError(RunError):
    """ONNX Runtime refused a model."""


@dataclass(frozen=True)
class Backend:
    """Where and how models run. `optimized` runs have the arithmetic of ORT's own settings.

    To be timed they run `deployed`, with its ways of holding memory too.

    `profile` is the start of the path of a file in which to note each kernel that runs.
    `concurrency` is how many runs may go on at once, each with up to `threads` threads.
    `captured` runs are replayed as a CUDA graph.
    """

    provider: str = "cpu"
    optimized: bool = False
    threads: int = 1
    deployed: bool = False
    profile: str = ""
    spinning: bool = True
    libraries: tuple[str, ...] = ()
    concurrency: int = 1
    captured: bool = False

    @property
    def is_repeatable(self) -> bool:
        """Whether the same inputs are sure to give the same bits."""
        return self.provider == "cpu"


@dataclass(frozen=True)
class Program:
    """A model, as bytes or a path.

    weights: those that it takes as inputs. constants: the bytes of its external ones, by location.
    outline_of: if it comes as bytes, the file beside which its external data is.
    input_names: what it calls the inputs of the model that it was made from, if not the same.
    notes_shapes: whether its last output holds the shapes of inner values.
    """

    model: bytes | str
    weights: Mapping[str, Stored] = field(default_factory=dict)
    random: bool = False
    constants: Mapping[str, Stored] = field(default_factory=dict)
    outline_of: str = ""
    input_names: Mapping[str, str] | None = None
    notes_shapes: bool = False

    def named(self, feeds: Feeds) -> Feeds:
        names = self.input_names
        return (
            feeds
            if names is None
            else {names.get(name, name): item for name, item in feeds.items()}
        )

    @property
    def file(self) -> str:
        return self.model if isinstance(self.model, str) else self.outline_of

    @property
    def is_large(self) -> bool:
        """Whether it is worth starting threads for."""
        return any(isinstance(weight, Mapped) for weight in self.weights.values())


class _Loaded(NamedTuple):
    model: bytes | str
    file: str
    backend: Backend
    owner: object


class Session:
    """With an `owner`, what was loaded stays for its further jobs, as long as there is room."""

    def __init__(self, program: Program, backend: Backend, owner: object = None) -> None:
        self.program, self.backend = program, backend
        key = _Loaded(program.model, program.file, backend, owner)
        self._session = _kept.pop(key, None)
        _make_room()
        self._session = self._session or _open(program, backend)
        if owner is not None and not (program.random or program.constants):
            _kept[key] = self._session
        self._is_narrow = narrow.is_needed(self._session)
        self._weights: dict[str, Any] = {}
        self._has_run = False

    @property
    def concurrency(self) -> int:
        """Random operators draw in turn, so their runs cannot overlap."""
        return 1 if self.program.random else self.backend.concurrency

    def run(self, feeds: Feeds) -> list[Any]:
        """Run on `feeds`, which may stand in for weights too."""
        self._has_run = True
        missing = self.program.weights.keys() - self._weights.keys() - feeds.keys()
        self._weights |= fetch_all([{name: self.program.weights[name] for name in missing}])[0]
        given = self._weights | {name: fetch(stored) for name, stored in feeds.items()}
        try:
            if self._is_narrow:
                return narrow.run(onnxruntime(), self._session, given)
            return list(self._session.run(None, given))
        except Exception as error:
            raise _explained(error, RunError) from None

    def bound(self, feeds: Feeds, device: str) -> Callable[[], None]:
        """A run whose tensors stay on `device`, at the same addresses each time."""
        binding, on_device = self._session.io_binding(), onnxruntime().OrtValue.ortvalue_from_numpy

        def run() -> None:
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        try:
            for name, stored in feeds.items():
                binding.bind_ortvalue_input(name, on_device(fetch(stored), device))
            # The first run allocates the outputs, and later ones write into them.
            for output in self._session.get_outputs():
                binding.bind_output(output.name, device)
            run()
        except Exception as error:
            raise _explained(error, RunError) from None
        return run

    def run_in_place(self, feeds: Mapping[str, Any], shared: Mapping[str, int]) -> list[Any]:
        """Run with each input in `shared` as the memory of the output at that position."""
        binding, on_device = self._session.io_binding(), onnxruntime().OrtValue.ortvalue_from_numpy
        device = "cuda" if self.backend.provider == "cuda" else "cpu"
        weights = {name: fetch(stored) for name, stored in self.program.weights.items()}
        try:
            given = {name: on_device(item, device) for name, item in {**weights, **feeds}.items()}
            for name, item in given.items():
                binding.bind_ortvalue_input(name, item)
            buffers = {at: given[name] for name, at in shared.items()}
            for at, output in enumerate(self._session.get_outputs()):
                if at in buffers:
                    binding.bind_ortvalue_output(output.name, buffers[at])
                else:
                    binding.bind_output(output.name)
            self._session.run_with_iobinding(binding)
            return list(binding.copy_outputs_to_cpu())
        except Exception as error:
            raise _explained(error, RunError) from None

    def rewind(self) -> None:
        """Make random operators start their sequences again."""
        if self.program.random and self._has_run:
            self._session, self._has_run = _open(self.program, self.backend), False

    def finish_profile(self) -> Path:
        return Path(self._session.end_profiling())


def _make_room() -> None:
    """A file's model goes when another comes. Those that are fed their weights are small."""
    for age, key in enumerate(reversed(list(_kept))):
        if age >= _KEPT_SESSIONS or key.file:
            del _kept[key]


def rule_out_device(
    error: RunError | str, program: Program, backend: Backend, feeds: Feeds
) -> None:
    """Raise if `program` failed only for a limit of the device, since the CPU runs it."""
    if backend.provider != "cpu":
        with contextlib.suppress(RunError):
            Session(program, replace(backend, provider="cpu")).run(feeds)
            raise WorkerError(f"the device failed where the CPU does not: {error}")


def probe_provider(provider: str, model: bytes, feeds: Mapping[str, Any]) -> str | None:
    """Why `provider` cannot run `model` by itself, or None if it can."""
    try:
        _open(Program(model), Backend(provider), alone=True).run(None, feeds)
    except Exception as error:
        return str(_explained(error, RunError))
    return None


def probe_library(path: str) -> str | None:
    """Why the library of operators at `path` cannot be loaded, or None if it can."""
    try:
        onnxruntime().SessionOptions().register_custom_ops_library(path)
    except Exception as error:
        return str(_explained(error, LoadError))
    return None


def _open(program: Program, backend: Backend, *, alone: bool = False) -> Any:
    ort = onnxruntime()
    _opened.add(backend.provider)
    limit_memory(_opened == {"cpu"})
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = backend.threads
    for library in backend.libraries:
        options.register_custom_ops_library(library)
    if backend.deployed:
        # Threads that spin on after a run would slow the model that is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", f"{backend.spinning:d}")
    else:
        _set_up_for_checks(options, backend)
    if program.notes_shapes:
        # Shape nodes then run as soon as they can, and do not keep their operands in memory.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if program.outline_of:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(Path(program.outline_of).parent))
    if backend.profile:
        options.enable_profiling, options.profile_file_prefix = True, backend.profile
    if alone and backend.provider != "cpu":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    [constants] = fetch_all([program.constants])
    if buffers := list(constants.values()):
        lengths = list(map(len, buffers))
        options.add_external_initializers_from_files_in_memory(list(constants), buffers, lengths)
        options.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
    try:
        providers = select_provider(
            backend.provider,
            options,
            tf32=backend.deployed or backend.optimized,
            timed=backend.deployed,
            captured=backend.captured,
        )
        session = ort.InferenceSession(program.model, options, providers, enable_fallback=False)
    except Exception as error:
        raise _explained(error, LoadError) from None
    session.buffers = buffers  # It reads them for as long as it lives.
    return session


def _set_up_for_checks(options: Any, backend: Backend) -> None:
    options.enable_mem_pattern = False
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not backend.optimized:
        options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
    if backend.provider != "cpu":
        options.use_deterministic_compute = not backend.optimized
    elif not backend.optimized:
        # Prepacking keeps a second copy of the weights, and gains nothing over a few runs.
        options.add_session_config_entry("session.disable_prepacking", "1")


def _explained(error: Exception, kind: type[RunError]) -> Exception:
    message = _SOURCE_PLACE.sub("", " ".join(str(error).split()))[:400]
    if is_device_fault(str(error)):
        return WorkerError(f"the device failed: {message}")
    return MemoryError(message) if _EXHAUSTED.search(message) else kind(message)
