"""Computing the values that follow from constants."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.check.claim import Side
from graphopt.check.execute.context import Context
from graphopt.check.execute.recall import digest
from graphopt.check.execute.writer import Unwritable, Writer
from graphopt.files.tensors import FileTensor
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import upstream
from graphopt.graph.decline import Decline
from graphopt.graph.editor import Editor
from graphopt.ort.arrays import Mapped, Stored, fetch
from graphopt.ort.session import Backend, RunError
from graphopt.ort.worker import WorkerError


class Evaluator:
    """Runs on the CPU whatever the provider, so that the bytes are repeatable."""

    def __init__(self, editor: Editor, context: Context) -> None:
        self._editor, self._context = editor, context
        self._known: dict[bytes, list[Stored] | str] = {}

    def __call__(self, values: Sequence[ir.Value]) -> list[Array | ir.TensorProtocol]:
        """Large results stay in the file that the worker wrote."""
        nodes, _ = upstream(values, lambda value: constant_tensor(value) is None)
        try:
            program = Writer(
                Side(self._editor.model, self._editor.shapes, {}, [], nodes, values), self._context
            ).program()
            if (key := digest(program)) not in self._known:
                self._known[key] = "it failed before"
                [self._known[key]] = self._context.run(program, Backend(), [{}])
            if isinstance(found := self._known[key], str):
                raise RunError(found)
        except (RunError, Unwritable, WorkerError) as error:
            raise Decline(f"ONNX Runtime cannot compute it: {error}") from None
        if not found or not all(isinstance(each, np.ndarray | Mapped) for each in found):
            raise Decline("ONNX Runtime does not give a tensor for it")
        return list(map(_result, found))


def _result(stored: Stored) -> Array | ir.TensorProtocol:
    if isinstance(stored, Mapped) and (dtype := ir.DataType.from_numpy(stored.dtype)).bitwidth >= 8:
        return FileTensor(stored.path, stored.offset, dtype, stored.shape)
    return np.array(fetch(stored))
