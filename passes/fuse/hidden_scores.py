"""Scores that the model throws away, and that Attention would only add its mask to.

`Where(mask, scores, lowest)` hides a score whatever it is. A sum does not hide NaN or infinity, and
one of them spoils its whole row. So the keys and queries behind hidden scores are set to zero,
unless a NaN in them would be in the values too, from where it spoils the original as well.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphopt import Decline, Node, Rewriter, Value, analysis, scalar
from graphopt.toolkit import REARRANGEMENTS, operand

from ..common.reshaping import Shape, padded, reshaped
from .causal import is_causal
from .masks import total_of
from .scores import Core, Fill

_LINEAR = ("Conv", "Gemm", "MatMul")
_CUTS = ("Gather", "Slice", "Split")
_KEEPING_NAN = (*REARRANGEMENTS, "Add", "Sub", "Mul", "Div", "Cast", "Concat")
_KEEPING_FINITE = (
    *(*_LINEAR, *_CUTS, *_KEEPING_NAN, "Neg", "Sum", "Where", "Pad", "Sin", "Cos", "Tanh"),
    *("Relu", "Sigmoid", "Gelu", "RotaryEmbedding", "LayerNormalization", "RMSNormalization"),
)
# By operator: the input outside whose domain it gives NaN or infinity.
_PARTIAL = {"Div": 1, **dict.fromkeys(("Exp", "Log", "Pow", "Reciprocal", "Sqrt"), 0)}


class _Risk(enum.IntEnum):
    """Whether a value may be NaN or infinite where the values of the attention are not."""

    NONE = 0
    UNKNOWN = 1
    FROM_FINITE_INPUTS = 2


class Zeroing(NamedTuple):
    """Which operands need zeros where `fills` hide all their scores."""

    fills: Sequence[Fill] = ()
    queries: bool = False
    keys: bool = False

    def draft(
        self, rw: Rewriter, query: Value, key: Value, sizes: Shape, sized: Sequence[Value]
    ) -> tuple[Value, Value]:
        """The two operands, in three axes or four, for scores of `sizes`."""
        if (self.queries or self.keys) and (total := total_of(rw, self.fills, sizes, sized)):
            batch, heads, rows, columns = padded(rw.shape(total), 4)
            if self.queries:
                peaks = total if columns == 1 else rw.op.ReduceMax(total, axes=[-1])
                query = _zeroed(rw, query, peaks, (batch, heads, rows, 1), sized)
            if self.keys:
                peaks = total if rows == 1 else rw.op.ReduceMax(total, axes=[-2])
                key = _zeroed(rw, key, peaks, (batch, heads, columns, 1), sized)
        return query, key


def find_zeroing(rw: Rewriter, core: Core) -> Zeroing:
    """Declines where the model itself may make a NaN that no zeros would keep out."""
    fills = [mask for mask in core.scores.masks if isinstance(mask, Fill)]
    if not fills and not core.zeroes_nan:
        return Zeroing()
    shared = _spreading_to(rw, core.value.value, False)
    queries, keys = (_risk(rw, each.value, shared) for each in (core.query, core.key))
    if core.zeroes_nan and _Risk.FROM_FINITE_INPUTS in (queries, keys):
        raise Decline("a score may be NaN, for which the model gives zeros")
    is_per_key = all(padded(rw.shape(fill.value), 2)[-2] == 1 for fill in fills)
    if keys is _Risk.FROM_FINITE_INPUTS and not is_per_key:
        raise Decline("a score may be NaN, which the model hides from some queries only")
    # A causal mask leaves each query and each key a score.
    if not fills or is_causal(rw, core.scores.masks, rw.shape(core.weights[0])):
        return Zeroing()
    return Zeroing(fills, bool(queries), bool(keys))


def _zeroed(rw: Rewriter, x: Value, mask: Value, shape: Shape, sized: Sequence[Value]) -> Value:
    batch, heads, length, _ = shape
    is_packed = rw.rank(x) == 3
    if heads not in (1, None if is_packed else rw.shape(x)[1]):
        raise Decline("a score may be NaN, which the model hides in some heads only")
    mask = reshaped(rw, mask, (batch, length, 1) if is_packed else shape, sized)
    return rw.op.Where(rw.op.Less(mask, 0), 0, x)


@analysis(otherwise=frozenset(), shared=False)
def _spreading_to(rw: Rewriter, x: Value, node: Node | None, is_cut: bool) -> frozenset[Value]:
    """The values from which a NaN reaches `x`. One that is cut counts only before a product."""
    found = frozenset([] if is_cut else [x])
    if node is None or node.op_type not in (*_LINEAR, *_CUTS, *_KEEPING_NAN):
        return found
    if node.op_type in _LINEAR:
        return found.union(*(_spreading_to(rw, each, False) for each in node.inputs[:2]))
    is_cut = is_cut or node.op_type in _CUTS
    floats = (v for v in node.inputs if v and rw.shapes.dtype(v) == rw.shapes.dtype(operand(node)))
    return found.union(*(_spreading_to(rw, each, is_cut) for each in floats))


@analysis(otherwise=_Risk.UNKNOWN, shared=False)
def _risk(rw: Rewriter, x: Value, node: Node | None, shared: frozenset[Value]) -> _Risk:
    dtype = rw.shapes.dtype(x)
    if x in shared or (dtype is not None and not dtype.is_floating_point()):
        return _Risk.NONE
    if rw.tensor(x) is not None:
        return _Risk.NONE if np.isfinite(scalar.of(rw, x) or 0) else _Risk.FROM_FINITE_INPUTS
    if node is not None and node.op_type in _PARTIAL and not _is_total(rw, node):
        is_guarded = _has_epsilon(rw, operand(node, _PARTIAL[node.op_type]))
        return _Risk.UNKNOWN if is_guarded else _Risk.FROM_FINITE_INPUTS
    if node is None or node.op_type not in (*_KEEPING_FINITE, *_PARTIAL):
        return _Risk.UNKNOWN
    # A cache holds the keys of earlier steps.
    has_cache = node.op_type == "Concat" and operand(node).is_graph_input() and rw.rank(x) > 2
    has_cache = has_cache and rw.shape(operand(node))[-1] == rw.shape(x)[-1]
    risks: list[_Risk] = [_risk(rw, each, shared) for each in node.inputs[has_cache:] if each]
    return max(risks, default=_Risk.UNKNOWN)


def _is_total(rw: Rewriter, node: Node) -> bool:
    """Whether a constant second operand makes `node` defined everywhere."""
    constant = rw.constant(node.inputs[1]) if node.op_type in ("Div", "Pow") else None
    if constant is None:
        return False
    return bool(constant.all() if node.op_type == "Div" else np.isin(constant, (1, 2, 3)).all())


@analysis(otherwise=False, shared=False)
def _has_epsilon(rw: Rewriter, x: Value, node: Node | None) -> bool:
    if node is not None and node.op_type in ("Add", "Max", "Clip"):
        return any((scalar.of(rw, each) or 0) > 0 for each in node.inputs[:2])
    if node is not None and node.op_type in (*REARRANGEMENTS, "Cast", "Pow", "Sqrt"):
        return _has_epsilon(rw, operand(node))
    return False
