"""The user's model as a file that ONNX Runtime can load, with nothing in it changed."""

from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from graphopt.files import atomic, formats
from graphopt.files.external import Origin
from graphopt.files.load import ModelSource
from graphopt.files.save import runnable_path, save
from graphopt.files.scratch import Scratch


def own_file(source: ModelSource | None, model: ir.Model, scratch: Scratch) -> Path:
    """`model` was loaded from `source`, or has none. It is saved only where that cannot run."""
    origin, copy = Origin.of(model), scratch.file(".onnx")
    path = None if source is None or isinstance(source, ir.Model) else runnable_path(model)
    # ONNX Runtime refuses weights that are behind a link, although such a model is fine.
    if path and not any(file.is_symlink() for file in (path, *origin.data_files)):
        return path
    if source is not None and origin.path and origin.path.suffix.lower() in formats.TEXT_SUFFIXES:
        source = formats.read_model_file(origin.path)[0]
    if isinstance(source, onnx.ModelProto) and not origin.data_files:
        with suppress(ValueError, EncodeError):  # past 2 GB
            atomic.write_atomically(copy, source.SerializeToString())
            return copy
    save(model, copy)
    return copy
