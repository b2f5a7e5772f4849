"""Libraries of custom operators, from `--custom-ops`."""

from collections.abc import Sequence
from pathlib import Path

from graphopt.base.errors import InputError
from graphopt.base.options import StrPath
from graphopt.ort.session import probe_library
from graphopt.ort.worker import WORKER, WorkerError

_PROBE_SECONDS = 120


def usable_libraries(paths: Sequence[StrPath] | StrPath) -> tuple[str, ...]:
    """The absolute paths, once ONNX Runtime has loaded each library."""
    listed = paths if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
    return tuple(dict.fromkeys(_usable(Path(path)) for path in listed))


def _usable(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"there is no operator library {path}; check the path")
    library = str(path.resolve())
    try:
        obstacle = WORKER.call(_PROBE_SECONDS, probe_library, library)
    except WorkerError as error:
        obstacle = str(error)
    if obstacle:
        raise InputError(
            f"cannot load the operator library {path}: {obstacle}; "
            "give a shared library for this machine that exports RegisterCustomOps"
        )
    return library
