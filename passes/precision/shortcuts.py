"""TensorRT fuses a residual Add into an int8 Conv only if the shortcut comes as int8 too."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from graphopt import Node, Replacement, Rewrite, Rewriter, Value
from graphopt.toolkit import Search

_HEADROOM = 1.1


def quantize_shortcuts(rw: Rewriter) -> Iterator[Replacement]:
    shortcuts = {add: value for add in rw.graph if (value := _shortcut(rw, add))}
    if not shortcuts:
        return
    peaks = [rw.op.ReduceMax(rw.op.Abs(value), keepdims=0) for value in shortcuts.values()]
    largest = np.max(list(rw.calibration.observe(rw.graph, peaks)), axis=0)
    scales = {
        add: np.float32(peak * _HEADROOM / 127)
        for add, peak in zip(shortcuts, largest, strict=True)
        if 0 < peak < np.inf
    }

    def draft(adds: Sequence[Node]) -> dict[Value, Value]:
        replace = {}
        for add in adds:
            grid = rw.value(scales[add]), rw.value(np.int8(0))
            rounded = rw.op.DequantizeLinear(rw.op.QuantizeLinear(shortcuts[add], *grid), *grid)
            inputs = (rounded if value is shortcuts[add] else value for value in add.inputs)
            replace[add.outputs[0]] = rw.op.Add(*inputs)
        return replace

    search = Search(rw, rw.calibration, list(scales), draft, lambda adds: dict.fromkeys(adds, 1.0))
    yield Rewrite(draft(search.best()), error=math.inf)


def _shortcut(rw: Rewriter, add: Node) -> Value | None:
    if add.op_type != "Add" or add.domain or rw.is_kept(add) or len(set(add.inputs)) < 2:
        return None
    for main, other in (add.inputs, add.inputs[::-1]):
        conv = rw.producer(main, "Conv")
        if conv and main and other and rw.producer(conv.inputs[0], "DequantizeLinear"):
            is_map = rw.tensor(other) is None and rw.shapes.shape(other) == rw.shapes.shape(main)
            return other if is_map else None
    return None
