"""Tensors that stay in their file, or stay sparse, until someone asks for the numbers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir
from onnx_ir._core import TensorBase

from graphopt.base.errors import InputError

SMALL_TENSOR_BYTES = 1024
"""Tensors up to this size are held in memory, and are written inside the model file."""

_CHUNK_BYTES = 1 << 20
_KEPT_BYTES = 16 << 10  # biases and scales, which rules read again and again

LITERAL_TYPES = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}

Stamp = tuple[int, int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    """What tells a file from the one that later takes its name."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def tensor_of(array: npt.NDArray[Any]) -> ir.TensorProtocol:
    """A tensor in memory. Text must be encoded first, or onnx-ir would write its pointers."""
    if array.dtype.kind not in "OSU":
        return ir.Tensor(np.asarray(array, order="C"))
    encoded = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
    return ir.StringTensor(encoded, shape=ir.Shape(array.shape))


class _OnDemandTensor(TensorBase):
    """A tensor that holds no array until `numpy()` is called."""

    def __init__(self, dtype: ir.DataType, shape: ir.Shape | Sequence[int], name: str | None):
        super().__init__(name=name)
        self.raw = None
        self._dtype = dtype
        self._shape = ir.Shape(list(shape), frozen=True)

    @property
    def dtype(self) -> ir.DataType:  # type: ignore[override]
        return self._dtype

    @property
    def shape(self) -> ir.Shape:  # type: ignore[override]
        return self._shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.asarray(self.numpy(), dtype=dtype)

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return self.numpy().__dlpack__(stream=stream)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()

    def __repr__(self) -> str:
        return f"{self._repr_base()}(name={self.name!r})"


class FileTensor(_OnDemandTensor):
    """A tensor whose raw little-endian bytes lie in the file `path`, from `offset` on.

    The offset need not be aligned. With a `stamp`, reading fails if the file was replaced since.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        offset: int,
        dtype: ir.DataType,
        shape: ir.Shape | Sequence[int],
        name: str | None = None,
        *,
        stamp: Stamp | None = None,
    ) -> None:
        super().__init__(dtype, shape, name)
        self.path = Path(path)
        self.offset = offset
        self.stamp = stamp
        self._kept: npt.NDArray[Any] | None = None

    def numpy(self) -> npt.NDArray[Any]:
        if self.dtype.bitwidth < 8:
            packed = onnx.TensorProto(
                data_type=self.dtype, dims=self.shape.numpy(), raw_data=self.tobytes()
            )
            return ir.serde.TensorProtoTensor(packed).numpy()
        if self._kept is not None:
            return self._kept
        with self._open() as file:
            array = np.fromfile(file, self.dtype.numpy(), self.size).reshape(self.shape.numpy())
        if array.nbytes <= _KEPT_BYTES:
            array.flags.writeable = False
            self._kept = array
        return array

    def tobytes(self) -> bytes:
        with self._open() as file:
            return file.read(self.nbytes)

    def tofile(self, file: BinaryIO) -> None:
        with self._open() as source:
            for start in range(0, self.nbytes, _CHUNK_BYTES):
                file.write(source.read(min(_CHUNK_BYTES, self.nbytes - start)))

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        changed = f"{self.path} was changed or removed while its weights were in use; run again"
        try:
            file = self.path.open("rb")
        except FileNotFoundError as error:
            raise InputError(changed) from error
        with file:
            if self.stamp not in (None, stamp_of(os.fstat(file.fileno()))):
                raise InputError(changed)
            file.seek(self.offset)
            yield file


class SmallTensor(ir.serde.TensorProtoTensor):
    """A tensor in the model's message. Rules read these all the time, so each is decoded once."""

    def __init__(self, proto: onnx.TensorProto) -> None:
        super().__init__(proto)
        self._array: npt.NDArray[Any] | None = None

    @cached_property
    def shape(self) -> ir.Shape:  # type: ignore[override]
        return super().shape

    @cached_property
    def dtype(self) -> ir.DataType:  # type: ignore[override]
        return super().dtype

    @cached_property
    def size(self) -> int:
        return super().size

    @cached_property
    def nbytes(self) -> int:
        return super().nbytes

    def numpy(self) -> npt.NDArray[Any]:
        if self._array is None:
            self._array = super().numpy()
            self._array.flags.writeable = False
        return self._array


class SparseTensor(_OnDemandTensor):
    """A sparse weight. Operators see it dense, and it is written back as it came."""

    def __init__(self, proto: onnx.SparseTensorProto, *, from_constant: bool) -> None:
        super().__init__(ir.DataType(proto.values.data_type), proto.dims, proto.values.name)
        self.proto = proto
        self.from_constant = from_constant

    def numpy(self) -> npt.NDArray[Any]:
        values = onnx.numpy_helper.to_array(self.proto.values)
        indices = onnx.numpy_helper.to_array(self.proto.indices)
        dense = np.zeros(self.shape.numpy(), values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense

    def tobytes(self) -> bytes:
        return ir.Tensor(self.numpy()).tobytes()
