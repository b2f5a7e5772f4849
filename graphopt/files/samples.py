"""Reads sample inputs, from files or from memory, one sample at a time."""

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any, overload

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphopt.base.errors import InputError
from graphopt.base.options import Options, Samples
from graphopt.files import limits
from graphopt.files.feeds import Feeds, fit_feeds, unstacked
from graphopt.files.folders import files_below
from graphopt.files.model_folder import is_folder
from graphopt.files.pictures import is_picture, read_picture
from graphopt.files.ports import required_inputs
from graphopt.files.raw import Batch, audio_batches, is_audio, text_batches
from graphopt.files.texts import is_text

_FORMS = (
    "give an .npz keyed by input name, a folder of them, test_data_set_N folders, pictures, "
    "recordings, or texts as .txt, .csv or .jsonl"
)
_UNREADABLE = (
    ValueError,
    TypeError,
    KeyError,
    EOFError,
    OverflowError,
    MemoryError,
    RuntimeError,
    SyntaxError,
    TokenError,
    DecodeError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_samples(
    source: Samples, model: ir.Model, *, by_item: bool = False, options: Options | None = None
) -> Sequence[Feeds]:
    """The samples in `source`, each read and fitted to the inputs of `model` when it is indexed.

    The first is tried at once, so that the usual mistakes show before any work is done. A lone
    entry that is a stack of samples is taken apart; with `by_item`, also if it is a valid batch.
    """
    entries: list[Any]
    if isinstance(source, str | os.PathLike):
        entries = _find_samples(Path(source))
    elif isinstance(source, Mapping | np.ndarray) or not isinstance(source, Iterable):
        entries = [source]
    else:
        entries = list(source)
    if not entries:
        raise InputError("no samples were given; pass at least one dict of arrays by input name")
    if batches := _raw_reader(entries[0]):
        entries = batches(list(map(Path, entries)), model, options or Options())
    elif len(entries) == 1:
        with suppress(InputError):
            is_path = isinstance(entries[0], str | os.PathLike)
            content = _read(Path(entries[0]), model) if is_path else entries[0]
            entries = unstacked(content, model, by_item) or entries
    samples = _Samples(entries, model)
    samples[0]
    return samples


def is_raw(source: Samples | None) -> bool:
    """Whether it is texts or recordings."""
    if isinstance(source, str | os.PathLike):
        with suppress(InputError):
            return bool(_raw_reader(_find_samples(Path(source))[0]))
    return isinstance(source, list | tuple) and any(map(_raw_reader, source[:1]))


def _raw_reader(entry: Any) -> Callable[[list[Path], ir.Model, Options], list[Batch]] | None:
    if not isinstance(entry, str | os.PathLike) or is_folder(entry):
        return None
    return (
        text_batches if is_text(Path(entry)) else audio_batches if is_audio(Path(entry)) else None
    )


class _Samples(Sequence[Feeds]):
    def __init__(self, entries: list[Any], model: ir.Model) -> None:
        self._entries = entries
        self._model = model

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Feeds: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Feeds]: ...
    def __getitem__(self, index: int | slice) -> Feeds | Sequence[Feeds]:
        if isinstance(index, slice):
            return _Samples(self._entries[index], self._model)
        entry = self._entries[index]
        is_path = isinstance(entry, str | os.PathLike)
        entry = entry() if isinstance(entry, partial) else entry
        try:
            return fit_feeds(_read(Path(entry), self._model) if is_path else entry, self._model)
        except InputError as error:
            raise InputError(f"{entry if is_path else f'sample {index}'}: {error}") from error


def _find_samples(path: Path) -> list[Path]:
    try:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder; {_FORMS}")
        if not path.is_dir() or _tensor_files(path):
            return [path]
        found = [
            child
            for child in path.iterdir()
            if not child.name.startswith(".")  # macOS leaves a ._NAME beside each file it copies
            and (
                _tensor_files(child) if child.is_dir() else child.suffix.lower() in (".npz", ".npy")
            )
        ]
        # Pictures and recordings often have notes or transcripts beside them.
        for is_sample in (is_picture, is_audio, is_text):
            found = found or list(filter(is_sample, files_below(path)))
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check its access") from error
    if not found:
        raise InputError(f"{path}: the folder holds no samples; {_FORMS}")
    return sorted(found, key=_natural_order)


def _natural_order(path: Path) -> list[tuple[str, int]]:
    parts = re.findall(r"([^0-9]*)([0-9]*)", str(path.with_suffix("")))
    return [*((text, int(digits or 0)) for text, digits in parts), (path.name, 0)]


def _tensor_files(folder: Path) -> list[Path]:
    files = [f for f in folder.iterdir() if re.fullmatch(r"input_[0-9]+\.pb", f.name.lower())]
    return sorted(files, key=_natural_order)


def _read(path: Path, model: ir.Model) -> Any:
    try:
        if path.is_dir():
            return _read_test_data(_tensor_files(path), model)
        if not path.is_file():
            raise InputError(f"this is not a file; {_FORMS}")
        if is_picture(path):
            return read_picture(path, model)
        return _read_test_data([path], model) if path.suffix.lower() == ".pb" else _read_numpy(path)
    except OSError as error:
        raise InputError(f"cannot read it ({error.strerror or error}); check the file") from error
    except _UNREADABLE as error:
        if "allow_pickle" in str(error):
            raise InputError(
                "it holds pickled objects, which are never loaded; save plain arrays with "
                "numpy.savez(path, NAME=array), and strings with dtype=str"
            ) from error
        raise InputError(f"the file is truncated or corrupt ({error}); save it again") from error


def _read_numpy(path: Path) -> Any:
    with path.open("rb") as file:
        head = file.read(6)
        file.seek(0)
        if head == b"\x93NUMPY":
            _check_bytes(path.stat().st_size)
            return np.load(file, allow_pickle=False)
        if head.startswith(b"\x80"):
            raise InputError(f"this is a pickle, which is never loaded; {_FORMS}")
        if not head.startswith(b"PK"):
            raise InputError(f"this is {'not a NumPy file' if head else 'empty'}; {_FORMS}")
        with np.load(file, allow_pickle=False) as archive:
            members = archive.zip.infolist()
            if any(member.filename.endswith(".pkl") for member in members):
                raise InputError(f"this is a PyTorch pickle, which is never loaded; {_FORMS}")
            _check_bytes(sum(member.file_size for member in members))
            return dict(archive)


def _check_bytes(size: int) -> None:
    limits.enforce("bytes in one sample", size, limits.MAX_SAMPLE_BYTES, "use a smaller batch")


def _read_test_data(files: list[Path], model: ir.Model) -> Feeds:
    """ONNX's test data goes by the name stored in each file, or else by position."""
    _check_bytes(sum(file.stat().st_size for file in files))
    by_name = {value.name: value for value in model.graph.inputs}
    required = required_inputs(model)
    in_order = required if len(files) <= len(required) else list(model.graph.inputs)
    if len(files) > len(in_order):
        raise InputError(f"it holds {len(files)} inputs, and the model takes {len(in_order)}")
    feeds = {}
    for file, value in zip(files, in_order, strict=False):
        name, content = _read_message(file.read_bytes(), value.type)
        feeds[name if name in by_name else value.name or ""] = content
    return feeds


def _read_message(data: bytes, declared: ir.TypeProtocol | None) -> tuple[str, Any]:
    if isinstance(declared, ir.SequenceType):
        sequence = onnx.SequenceProto.FromString(data)
        return sequence.name, onnx.numpy_helper.to_list(sequence)
    if isinstance(declared, ir.OptionalType):
        optional = onnx.OptionalProto.FromString(data)
        return optional.name, onnx.numpy_helper.to_optional(optional)
    if isinstance(declared, ir.OpaqueType):
        mapping = onnx.MapProto.FromString(data)
        return mapping.name, onnx.numpy_helper.to_dict(mapping)
    tensor = onnx.TensorProto.FromString(data)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError("a sample cannot have external data; save it as an .npz")
    return tensor.name, onnx.numpy_helper.to_array(tensor)
