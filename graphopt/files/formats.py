"""Reads a model file into a protobuf message, and says what a file is when it is not a model."""

import mmap
import os
import re
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from graphopt.base.errors import InputError
from graphopt.files import limits, walk, wire
from graphopt.files.tensors import Stamp, stamp_of
from graphopt.files.text import decode_text

TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")

_EXPORT = "export the model to ONNX first"
_DOWNLOAD = "download or export it again"
_OTHER_FORMATS = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the model; run `git lfs pull`"),
    (rb"(\.\./)*\.git/annex/|/annex/objects/", "a git-annex pointer; run `git annex get`"),
    (rb"PK\x03\x04.*\.npy", "a NumPy archive, not a model; samples go to --inputs"),
    (rb"\x93NUMPY", "a NumPy array, not a model; samples go to --inputs"),
    (rb"PK\x03\x04.*\.pkl", "a PyTorch file; export the model with torch.onnx.export"),
    (rb"PK\x03\x04", "a zip archive (PyTorch, Keras or other); unpack it, or " + _EXPORT),
    (rb"\x80[\x02-\x05]", "a pickle (PyTorch or other), which is never loaded; " + _EXPORT),
    (rb'.{4}\0{4}\{\s*"', "a safetensors file, which holds weights but no graph; " + _EXPORT),
    (rb".{4}TFL3", "a TFLite model; convert it to ONNX with tf2onnx"),
    (rb".{4}ORTM", "an ONNX Runtime .ort file; use the .onnx file that it was made from"),
    (rb"GGUF", "a GGUF file; " + _EXPORT),
    (rb"\x89HDF", "an HDF5 (Keras) file; " + _EXPORT),
    (rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh|.{257}ustar", "an archive; unpack it first"),
    (rb"\s*<(?i:!doctype|html|\?xml)", "a web page or XML, not a model; " + _DOWNLOAD),
)
_TEXT_MODEL = re.compile(rb"(\xef\xbb\xbf)?(\s|#[^\n]*\n)*<\s*(ir_version|opset_import)\s*:")
_SHORT_LIST_BYTES = 16 << 10
_MAX_BRACKETS = 4 * limits.MAX_NESTING


def read_model_file(path: Path) -> tuple[onnx.ModelProto, Stamp]:
    """The model in `path`, its large tensors left in the file, and the stamp of that file."""
    _check_is_file(path)
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size == 0:
                raise InputError(f"the file is empty; {_DOWNLOAD}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(data, path.suffix.lower()), stamp_of(status)
    except OSError as error:
        raise InputError(f"cannot read the file ({error.strerror}); check its access") from error


def read_outline(path: Path) -> onnx.ModelProto:
    """A binary file that is known to be sound, with its large weights as references into it.

    Short lists stay inside, since ONNX Runtime infers no shapes from external data.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        model: onnx.ModelProto = onnx.ModelProto.FromString(wire.strip_weights(data))
        for tensor in walk.tensor_protos(model):
            place = {entry.key: entry.value for entry in tensor.external_data}
            if place.get("location") == wire.IN_MODEL_FILE:
                offset, length = int(place["offset"]), int(place["length"])
                if length > _SHORT_LIST_BYTES:
                    wire.set_reference(tensor, path.name, offset, length)
                else:
                    wire.clear_reference(tensor)
                    tensor.raw_data = data[offset : offset + length]
    return model


def _check_is_file(path: Path) -> None:
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises on a folder that is closed to us)
        models = sorted(path.glob("*.[oO][nN][nN][xX]"))
        example = f", such as {models[0]}" if models else ""
        raise InputError(f"this is a folder; name the model file{example}")
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError("no such file; check the path")
    if not path.is_file():
        raise InputError("this is a pipe or a device; save the model to a file first")


def _parse(data: mmap.mmap, suffix: str) -> onnx.ModelProto:
    head = data[:4096]
    # A model starts with field 1, the IR version. A safetensors header length may look like that.
    is_binary = head.startswith(b"\x08") and head[4:8] != bytes(4)
    if not is_binary:
        for pattern, description in _OTHER_FORMATS:
            if re.match(pattern, head, re.DOTALL):
                raise InputError(f"this is {description}")
        if suffix in TEXT_SUFFIXES or _TEXT_MODEL.match(head):
            limits.enforce("bytes of text", len(data), limits.MAX_TEXT_BYTES, "save it as .onnx")
            return _parse_text(decode_text(data[:]))
    remedy = "export the model with external data"
    limits.enforce("bytes in one model file", len(data), limits.MAX_FILE_BYTES, remedy)
    model = onnx.ModelProto()
    try:
        wire.refuse_floods(data)
        model.ParseFromString(wire.strip_weights(data))
    except DecodeError as error:
        if is_binary:
            raise InputError(f"the file is truncated or corrupt ({error}); {_DOWNLOAD}") from error
        raise InputError("this is not an ONNX model; give an .onnx or .onnxtxt file") from error
    return model


def _parse_text(text: str) -> onnx.ModelProto:
    _check_brackets(text)
    try:
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, DecodeError, ValueError, IndexError, RuntimeError) as error:
        reason = error.args[0] if error.args else ""
        reason = reason.decode(errors="replace") if isinstance(reason, bytes) else str(reason)
        reason = " ".join(reason.split())
        if len(reason) > 300:
            reason = f"{reason[:150]} ... {reason[-150:]}"
        raise InputError(f"this is not valid ONNX text ({reason}); correct it") from error


def _check_brackets(text: str) -> None:
    """onnx's parser recurses on each bracket, and would overflow the stack."""
    depth = 0
    for token in re.finditer(r'"(?:[^"\\]|\\.)*+"|#.*|([({])|([)}])', text):
        if token[1]:
            depth += 1
            limits.enforce("nested brackets", depth, _MAX_BRACKETS, "flatten the model")
        elif token[2]:
            depth -= 1
