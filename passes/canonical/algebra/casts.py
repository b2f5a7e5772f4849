"""Casts whose detour through another type changes nothing."""

import numpy as np

from graphopt import DataType, Decline, Node, Replacement, Rewriter, Value, op, rule, value
from graphopt.toolkit import FLOATS

from ...common.uses import data

_INTEGERS = (
    *(DataType.INT8, DataType.INT16, DataType.INT32, DataType.INT64),
    *(DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64),
)
_PLAIN = (DataType.BOOL, *_INTEGERS, *FLOATS)


@rule(data(value("y", op.Cast(value("detour", op.Cast("x")), name="outer"))))
def merge_casts(rw: Rewriter, x: Value, detour: Value, y: Value, outer: Node) -> Replacement:
    source, middle, final = rw.dtype(x), rw.dtype(detour), rw.dtype(y)
    if not _holds(middle, source):
        return Decline("the first Cast loses information")
    if source == final:
        return x
    # Out of range, integers wrap around and floats do not.
    may_overflow = source in _INTEGERS and final in _INTEGERS and not _holds(final, source)
    if final not in _PLAIN or (middle in FLOATS and may_overflow):
        return Decline("the last Cast depends on the type that it is given")
    return rw.copy(outer, x).outputs


def _holds(wide: DataType, narrow: DataType) -> bool:
    """Whether every value of `narrow` is exactly a value of `wide`."""
    if narrow == DataType.BFLOAT16:
        return wide in (DataType.FLOAT, DataType.DOUBLE)
    if narrow not in _PLAIN or wide not in _PLAIN:
        return False
    if narrow in _INTEGERS and wide in FLOATS:
        return bool(narrow.bitwidth <= np.finfo(wide.numpy()).nmant)
    return np.can_cast(narrow.numpy(), wide.numpy(), "safe")
