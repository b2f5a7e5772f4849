"""Writes a model: atomically, to the same bytes each time, and one weight at a time."""

import itertools
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import onnx
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.files import atomic, limits, walk, wire
from graphopt.files.external import Origin
from graphopt.files.formats import TEXT_SUFFIXES
from graphopt.files.skeleton import Skeleton, to_skeleton
from graphopt.files.tensors import FileTensor, stamp_of
from graphopt.files.text import is_unicode

# Large weights start on a boundary at which every system can map a file.
_LARGE_BYTES, _LARGE_ALIGNMENT, _ALIGNMENT = 1 << 20, 1 << 16, 64


_FIRST_BYTE_OF_A_MODEL = 0x08  # The tag of `ir_version`.


def uses_external_data(model: ir.Model) -> bool:
    """Whether the file that `model` came from kept weights in other files."""
    return bool(Origin.of(model).data_files)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model as a protobuf message, with its weights inside."""
    proto, weights = to_skeleton(model)
    for tensor in walk.tensor_protos(proto):
        if (index := wire.list_index(tensor)) is not None:
            wire.clear_reference(tensor)
            tensor.raw_data = weights[index].tobytes()
    return proto


def check_destination(source: ir.Model | Origin, path: str | os.PathLike[str]) -> None:
    """Fail now, rather than after the work, if a model from `source` cannot be saved at `path`."""
    target = Path(path)
    if target.suffix.lower() in (*TEXT_SUFFIXES, ".ort"):
        raise InputError(f"cannot write {target}: models are written as binary ONNX; use .onnx")
    atomic.check_writable(target)
    origin = source if isinstance(source, Origin) else Origin.of(source)
    _protect_source(origin, target, target)
    if origin.data_files:
        _check_data_destination(origin, target)


def _check_data_destination(origin: Origin, target: Path) -> None:
    if not is_unicode(target.name):
        raise InputError(
            f"cannot write {target}: a model names its data file in UTF-8, and this name is not; "
            "choose another"
        )
    _protect_source(origin, target, data_path_of(target))


def runnable_path(model: ir.Model) -> Path | None:
    """The file that `model` came from, if that is binary ONNX and ONNX Runtime can name it."""
    path = Origin.of(model).path
    is_binary = path is not None and path.suffix.lower() not in TEXT_SUFFIXES
    return path if is_binary and is_unicode(str(path)) else None


def size_on_disk(model: ir.Model) -> int:
    """The bytes that `model` took as it came, or would take as binary ONNX."""
    if (path := runnable_path(model)) is not None:
        return sum(file.stat().st_size for file in (path, *Origin.of(model).data_files))
    proto, weights = to_skeleton(model)
    return wire.size_of(wire.embed_weights(proto.SerializeToString(), weights))


def save(
    model: ir.Model,
    path: str | os.PathLike[str],
    *,
    external_data: bool | None = None,
    data_path: Path | None = None,
) -> None:
    """Write `model` to `path`, and with external data its weights to `data_path`, which is beside
    it and by default `path` + ".data".

    By default the model keeps the form that its source had. Past 2 GB it always has external data.
    """
    target = Path(path)
    check_destination(model, target)
    skeleton = to_skeleton(model)
    if external_data is None:
        external_data = uses_external_data(model)
    pieces = wire.embed_weights(skeleton.proto.SerializeToString(), skeleton.weights)
    has_weights = len(pieces) > 1
    with atomic.explaining_failure(target):
        if has_weights and (external_data or wire.size_of(pieces) > limits.MAX_FILE_BYTES):
            _save_pair(skeleton, target, data_path or _unshared_data_path(target), Origin.of(model))
        else:
            _save_single(pieces, target)


def _save_single(pieces: Sequence[wire.Piece], target: Path) -> None:
    with atomic.draft_for(target) as draft:
        _write(pieces, draft)
        moves = _moves(pieces, [target])
        with atomic.writing_alone(target):
            atomic.publish(draft, target)
        _follow(moves, target)


def _save_pair(skeleton: Skeleton, target: Path, data_path: Path, origin: Origin) -> None:
    atomic.check_writable(data_path)
    _check_data_destination(origin, target)
    pieces, places = _lay_out(skeleton)

    def write_model(draft: Path, data: Path) -> None:
        for tensor, offset, length in places:
            wire.set_reference(tensor, data.name, offset, length)
        _write([skeleton.proto.SerializeToString()], draft)

    with atomic.draft_for(target) as model_draft, atomic.draft_for(target) as data_draft:
        _write(pieces, data_draft)
        write_model(model_draft, data_path)
        moves = _moves(pieces, [target, data_path])
        with atomic.writing_alone(target), ExitStack() as stack:
            if target.exists() and data_path.exists():
                stack.enter_context(_bridged(target, data_draft, write_model))
            with atomic.uninterrupted():
                atomic.publish(data_draft, data_path)
                atomic.publish(model_draft, target)
                _follow(moves, data_path)


@contextmanager
def _bridged(
    target: Path, data_draft: Path, write_model: Callable[[Path, Path], None]
) -> Iterator[None]:
    """Put the new model at `target` with a data file of its own, while the usual one is replaced.

    That file is a copy, since onnx refuses data that has two hard links.
    """
    bridge = atomic.unique_name(target, ".data")
    with atomic.draft_for(target) as model_draft, atomic.draft_for(target) as copy_draft:
        atomic.copy_to_draft(data_draft, copy_draft)
        write_model(model_draft, bridge)
        with atomic.uninterrupted():
            atomic.publish(copy_draft, bridge)
            atomic.publish(model_draft, target)
            yield
            bridge.unlink()


def _lay_out(
    skeleton: Skeleton,
) -> tuple[list[wire.Piece], list[tuple[onnx.TensorProto, int, int]]]:
    """The pieces of the data file, and each reference with its offset and length there."""
    pieces: list[wire.Piece] = []
    places = []
    end = 0
    for tensor in walk.tensor_protos(skeleton.proto):
        if (index := wire.list_index(tensor)) is not None:
            weight = skeleton.weights[index]
            padding = -end % (_LARGE_ALIGNMENT if weight.nbytes >= _LARGE_BYTES else _ALIGNMENT)
            pieces += [bytes(padding), weight]
            places.append((tensor, end + padding, weight.nbytes))
            end += padding + weight.nbytes
    return pieces, places


def _write(pieces: Sequence[wire.Piece], draft: Path) -> None:
    with atomic.open_draft(draft) as file:
        for piece in pieces:
            if isinstance(piece, FileTensor):
                piece.tofile(file)
            else:
                file.write(piece if isinstance(piece, bytes) else piece.tobytes())


def _moves(pieces: Sequence[wire.Piece], replaced: Sequence[Path]) -> list[tuple[FileTensor, int]]:
    """The weights whose file is about to be replaced, each with its offset among the pieces."""
    moves = []
    offset = 0
    for piece in pieces:
        if isinstance(piece, FileTensor) and any(_replaces(path, piece.path) for path in replaced):
            moves.append((piece, offset))
        offset += wire.size_of([piece])
    return moves


def _follow(moves: Sequence[tuple[FileTensor, int]], path: Path) -> None:
    """Keep a model usable after it was saved over its own source."""
    stamp = stamp_of(path.stat())
    for tensor, offset in moves:
        tensor.path, tensor.offset, tensor.stamp = path.absolute(), offset, stamp


def data_path_of(target: Path) -> Path:
    return target.with_name(f"{target.name}.data")


def _unshared_data_path(target: Path) -> Path:
    """The usual one, unless another model in the folder, such as a backup, needs that."""
    numbered = (target.with_name(f"{target.name}.{number}.data") for number in itertools.count(1))
    choices = itertools.chain([data_path_of(target)], numbered)
    return next(path for path in choices if not (path.exists() and _is_shared(path, target)))


def _is_shared(data: Path, target: Path) -> bool:
    entry = onnx.StringStringEntryProto(key="location", value=data.name).SerializeToString()
    for other in target.parent.iterdir():
        with suppress(OSError, ValueError):
            is_own = other.name == target.name or (other.is_symlink() and other.samefile(target))
            if is_own or not other.is_file() or other.suffix in (".data", ".tmp"):
                continue
            with (
                other.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view,
            ):
                if view[0] == _FIRST_BYTE_OF_A_MODEL and view.find(entry) >= 0:
                    return True
    return False


def _protect_source(origin: Origin, target: Path, written: Path) -> None:
    """Refuse to write over a file that the source needs, unless the source itself is replaced."""
    if origin.path is not None and _replaces(target, origin.path):
        return
    needed = [*origin.data_files, *filter(None, [origin.path])]
    if any(_replaces(written, file) for file in needed):
        raise InputError(
            f"cannot write {written}: the input model keeps its weights there; "
            "choose another output name"
        )


def _replaces(written: Path, file: Path) -> bool:
    """Whether renaming something to `written` changes what is read at `file`."""
    with suppress(OSError):
        entry = written.lstat()
        return os.path.samestat(entry, file.lstat()) or os.path.samestat(entry, file.stat())
    return False
