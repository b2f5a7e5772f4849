"""Chains of Transposes and views, as one Transpose with a view on either side where needed.

Axes are cut into factors until every view in the chain only regroups them. The whole chain is then
one permutation of those factors.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from graphopt import Decline, Dim, Node, Replacement, Rewriter, Value, op, rule

from ...common.axes import operand
from ...common.operators import VIEWS
from ...common.permutation import inverse, is_quick, perm_of, permute, transposed
from ...common.uses import require_data
from .views import viewed_as

_REARRANGING = (*VIEWS, "Transpose")
_LONGEST_CHAIN = 8


@dataclass(eq=False)
class _Factor:
    size: Dim
    halves: list["_Factor"] = field(default_factory=list)


_Axes: TypeAlias = list[list[_Factor]]


@rule(op(*_REARRANGING)(op(*_REARRANGING), ..., name="last"))
def merge_rearrangements(rw: Rewriter, last: Node) -> Replacement:
    """Starts at the end of a chain and tries its longest parts first, as those save the most."""
    require_data(rw, last.outputs[0])
    following = rw.sole_consumer(last.outputs[0])
    if following is not None and following.op_type in _REARRANGING and following.graph is rw.graph:
        return None
    chain = _chain_to(rw, last)
    for length in range(len(chain), 1, -1):
        for part in (chain[start : start + length] for start in range(len(chain) - length + 1)):
            if any(node.op_type == "Transpose" for node in part):
                with contextlib.suppress(Decline):
                    return {part[-1].outputs[0]: _shortened(rw, part)}
    return Decline("the chain is as short as it can be")


def _chain_to(rw: Rewriter, last: Node) -> list[Node]:
    chain = [last]
    while len(chain) < _LONGEST_CHAIN and rw.sole_consumer(source := operand(chain[0])):
        if (node := rw.producer(source, *_REARRANGING)) is None or node.graph is not rw.graph:
            break
        chain.insert(0, node)
    return chain


def _shortened(rw: Rewriter, chain: list[Node]) -> Value:
    x, result = operand(chain[0]), rw.shape(chain[-1].outputs[0])
    source = axes = [[] if size == 1 else [_Factor(size)] for size in rw.shape(x)]
    for node in chain:
        if node.op_type == "Transpose":
            axes = list(permute(axes, perm_of(rw, node)))
        else:
            axes = _regrouped(_factors(axes), rw.shape(node.outputs[0]))
    if (perm := _ordering(source, axes)) is not None:
        shape = rw.shape(x)
    elif (perm := _ordering(axes, source)) is not None:
        shape, perm = permute(result, perm), inverse(perm)
    else:
        raise Decline("it needs a view on both sides")
    views = (shape != rw.shape(x)) + (permute(shape, perm) != result)
    if 1 + views >= len(chain):
        raise Decline("no node would be saved")
    old_perms = [perm_of(rw, node) for node in chain if node.op_type == "Transpose"]
    if len(old_perms) == 1 and is_quick(old_perms[0]) and not is_quick(perm):
        raise Decline("the merged Transpose would be slower")
    return viewed_as(rw, transposed(rw, viewed_as(rw, x, shape), perm), result)


def _factors(axes: _Axes) -> list[_Factor]:
    """The factors of `axes` in order, as finely as they have been cut by now."""
    factors = []
    for factor in (factor for axis in axes for factor in axis):
        factors += _factors([factor.halves]) if factor.halves else [factor]
    return factors


def _regrouped(factors: list[_Factor], shape: Sequence[Dim]) -> _Axes:
    axes: _Axes = []
    for size in shape:
        axes.append([])
        while (have := math.prod(factor.size for factor in axes[-1])) != size:
            if not factors:
                raise Decline("the sizes are not known to match")
            needed, factor = _quotient(size, have), factors.pop(0)
            if not _divides(factor.size, needed):
                factor.halves = [_Factor(needed), _Factor(_quotient(factor.size, needed))]
                factor, rest = factor.halves
                factors.insert(0, rest)
            axes[-1].append(factor)
    if factors:
        raise Decline("the sizes are not known to match")
    return axes


def _divides(divisor: Dim, size: Dim) -> bool:
    return divisor != 0 and size != 0 and size // divisor * divisor == size


def _quotient(size: Dim, divisor: Dim) -> Dim:
    if not _divides(divisor, size):
        raise Decline("a view cuts across the axes")
    return size // divisor


def _ordering(axes: _Axes, wanted: _Axes) -> tuple[int, ...] | None:
    """The permutation of `axes` that has the factors in the order of `wanted`, if there is one."""
    order = _factors(wanted)
    units = [position for position, axis in enumerate(axes) if not axis]
    others = [position for position, axis in enumerate(axes) if axis]
    others.sort(key=lambda position: order.index(_factors([axes[position]])[0]))
    if _factors([axes[position] for position in others]) != order:
        return None
    # Unit axes can go anywhere. Where `wanted` has its own, no view is needed afterwards.
    fits = len(wanted) == len(axes) and sum(not axis for axis in wanted) == len(units)
    return tuple((others if axis else units).pop(0) for axis in (wanted if fits else axes))
