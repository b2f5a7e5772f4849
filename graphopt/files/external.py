"""Finds the bytes behind a model's references to external data, and checks that they are there."""

import copy
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.files import wire
from graphopt.files.tensors import (
    SMALL_TENSOR_BYTES,
    FileTensor,
    SmallTensor,
    SparseTensor,
    Stamp,
    stamp_of,
)

_META_KEY = "graphopt.origin"


@dataclass
class Origin:
    """The files that a model was read from."""

    path: Path | None = None
    stamp: Stamp | None = None
    data_files: dict[Path, Stamp] = field(default_factory=dict)

    @staticmethod
    def of(model: ir.Model) -> "Origin":
        origin: Origin = model.meta.get(_META_KEY, Origin())
        return origin

    def attach(self, model: ir.Model) -> None:
        model.meta[_META_KEY] = self


def resolve(
    tensor: ir.TensorProtocol, origin: Origin, weights: Sequence[ir.TensorProtocol]
) -> ir.TensorProtocol:
    """The tensor that a reference stands for. Any other tensor keeps its numbers."""
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        kept = SmallTensor(tensor.raw) if tensor.nbytes <= SMALL_TENSOR_BYTES else tensor
        kept.raw.ClearField("metadata_props")  # onnx-ir has a copy, and would write both
        return kept
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    if tensor.location == wire.IN_LIST and (tensor.offset or 0) < len(weights):
        found = _borrow(weights[tensor.offset or 0], origin)
    else:
        found = _locate(tensor, origin)
    found.name = tensor.name
    found.doc_string = tensor.doc_string
    found.metadata_props.update(tensor.metadata_props)
    return found


def _borrow(weight: ir.TensorProtocol, origin: Origin) -> ir.TensorProtocol:
    """The same numbers in a tensor that can be renamed without harm to the model that lent it."""
    if isinstance(weight, ir.ExternalTensor):
        return _locate(weight, origin)
    if isinstance(weight, FileTensor | SparseTensor | ir.Tensor | ir.LazyTensor):
        return copy.copy(weight)
    return ir.LazyTensor(lambda: weight, weight.dtype, ir.Shape(weight.shape.numpy()))


def _locate(tensor: ir.ExternalTensor, origin: Origin) -> ir.TensorProtocol:
    if tensor.dtype == ir.DataType.STRING or tensor.length not in (None, tensor.nbytes):
        raise InputError(
            f"the data of tensor '{tensor.name}' does not fit its type {tensor.dtype}"
            f"{tensor.shape}; the file is corrupt, so download or export it again"
        )
    if tensor.location == wire.IN_MODEL_FILE and origin.path and origin.stamp:
        path, stamp = origin.path, origin.stamp
    else:
        path = _data_path(tensor, origin)
        if path not in origin.data_files:
            origin.data_files[path] = _stamp_data_file(path)
        stamp = origin.data_files[path]
    offset = tensor.offset or 0
    _check_length(path, size=stamp[1], needed=offset + tensor.nbytes)
    found = FileTensor(path, offset, tensor.dtype, tensor.shape, stamp=stamp)
    return found if found.nbytes > SMALL_TENSOR_BYTES else ir.Tensor(found.numpy(), tensor.dtype)


def _data_path(tensor: ir.ExternalTensor, origin: Origin) -> Path:
    """Only the recorded location must stay in the folder: a link there may lead anywhere."""
    location = os.fspath(tensor.location)
    recorded = PureWindowsPath(location)  # reads both kinds of separator
    parts = Path(os.path.normpath(recorded.as_posix())).parts
    if recorded.anchor or not parts or parts[0] == ".." or "\0" in location:
        raise InputError(
            f"the external data of '{tensor.name}' is recorded at {location!r}, outside the "
            "model's folder; save the model again with its data beside it"
        )
    if tensor.base_dir:
        return Path(tensor.base_dir, *parts).absolute()
    if origin.path is None:
        raise InputError(
            f"the external data of '{tensor.name}' is not loaded, and its folder is unknown; "
            "pass the model's path instead"
        )
    beside_link = origin.path.parent.joinpath(*parts)
    if origin.path.is_symlink() and not os.path.lexists(beside_link):
        return origin.path.resolve().parent.joinpath(*parts)
    return beside_link


def _stamp_data_file(path: Path) -> Stamp:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"the external data {path} is not a file; put the data file there")
        path.open("rb").close()
    except FileNotFoundError as error:
        raise InputError(
            f"the external data file {path} is missing; copy it there, under that name"
        ) from error
    except OSError as error:
        raise InputError(
            f"cannot read the external data file {path} ({error.strerror}); check its access"
        ) from error
    return stamp_of(status)


def _check_length(path: Path, size: int, needed: int) -> None:
    if size < SMALL_TENSOR_BYTES and path.read_bytes().startswith(b"version https://git-lfs"):
        raise InputError(f"the external data file {path} is a Git LFS pointer; run `git lfs pull`")
    if size < needed:
        raise InputError(
            f"the external data file {path} is too short ({size:,} bytes, of at least "
            f"{needed:,}); download or export it again"
        )
