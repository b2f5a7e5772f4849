"""TensorRT fuses a residual Add into an int8 Conv only if the shortcut comes as int8 too."""

from collections.abc import Sequence

import numpy as np

from graphopt import Node, Rewriter, Value
from graphopt.toolkit import Candidate, Form, operand

from ..observing import peaks_of

_HEADROOM = 1.1


class Shortcuts(Form[Node]):
    def __init__(self, rw: Rewriter) -> None:
        super().__init__(rw, "int8")
        self._sides = {add: at for add in rw.graph for at in (0, 1) if _is_shortcut(rw, add, at)}
        peaks = peaks_of(rw, (operand(add, at) for add, at in self._sides.items()))
        self._scales = {
            add: np.float32(peak * _HEADROOM / 127)
            for add, at in self._sides.items()
            if 0 < (peak := peaks[operand(add, at)]) < np.inf
        }
        self.candidates = {add: Candidate("static", [add], is_minor=True) for add in self._scales}

    def draft(self, items: Sequence[Node]) -> dict[Value, Value]:
        rw, replace = self.rw, {}
        for add in items:
            inputs, at = list(add.inputs), self._sides[add]
            grid = rw.value(self._scales[add]), rw.value(np.int8(0))
            inputs[at] = rw.op.DequantizeLinear(rw.op.QuantizeLinear(inputs[at], *grid), *grid)
            replace[add.outputs[0]] = rw.op.Add(*inputs)
        return replace

    def report_that_none_fits(self) -> None:
        """The layers are quantized all the same."""


def _is_shortcut(rw: Rewriter, add: Node, at: int) -> bool:
    if add.op_type != "Add" or add.domain or rw.is_kept(add) or len(set(add.inputs)) < 2:
        return False
    shortcut, main = operand(add, at), operand(add, 1 - at)
    conv = rw.producer(main, "Conv")
    is_map = rw.tensor(shortcut) is None and rw.shapes.shape(shortcut) == rw.shapes.shape(main)
    return bool(is_map and conv and rw.producer(conv.inputs[0], "DequantizeLinear"))
