"""Chains of Transposes and views, as one Transpose with a view on either side where needed."""

import contextlib
from collections.abc import Sequence

from graphopt import (
    Decline,
    Dim,
    Node,
    Path,
    Replacement,
    Rewriter,
    Value,
    constraint,
    exclusive,
    extractor,
    op,
    rule,
    through,
    used_by,
    value,
)
from graphopt.toolkit import VIEWS, IndexMap, operand, perm_of

from ...common.permutation import inverse, is_quick, permute, transposed, undone
from ...common.reshaping import viewed_as
from ...common.uses import data, local

_REARRANGING = op(*VIEWS, "Transpose")


@extractor(through(local(exclusive(_REARRANGING)), name="path", at_least=1))
def _chain(rw: Rewriter, path: Path) -> tuple[Node, ...]:
    return path.nodes


@constraint("the chain goes on")
def _at_the_end(rw: Rewriter, result: Value) -> bool:
    return rw.match(used_by(exclusive("_"), _REARRANGING), result) is None


@rule(data(_at_the_end(_REARRANGING(value("before", _REARRANGING), ..., name="last"))))
def merge_rearrangements(rw: Rewriter, before: Value, last: Node) -> Replacement:
    """Starts at the end of a chain and tries its longest parts first, as those save the most."""
    chain = [*(_chain.of(rw, before) or ()), last]
    for length in range(len(chain), 1, -1):
        for part in (chain[start : start + length] for start in range(len(chain) - length + 1)):
            if any(node.op_type == "Transpose" for node in part):
                with contextlib.suppress(Decline):
                    return {part[-1].outputs[0]: _shortened(rw, part)}
    return Decline("the chain is as short as it can be")


def _shortened(rw: Rewriter, chain: list[Node]) -> Value:
    x, result = operand(chain[0]), rw.shape(chain[-1].outputs[0])
    try:
        shape, perm = rw.shape(x), _permutation(_composed(rw, chain, backwards=True), result)
    except Decline:
        perm = _permutation(_composed(rw, chain, backwards=False), rw.shape(x))
        shape, perm = permute(result, perm), inverse(perm)
    views = (shape != rw.shape(x)) + (permute(shape, perm) != result)
    if 1 + views >= len(chain):
        raise Decline("no node would be saved")
    old_perms = [perm_of(rw, node) for node in chain if node.op_type == "Transpose"]
    if len(old_perms) == 1 and is_quick(old_perms[0]) and not is_quick(perm):
        raise Decline("the merged Transpose would be slower")
    return viewed_as(rw, transposed(rw, viewed_as(rw, x, shape), perm), result)


def _composed(rw: Rewriter, chain: list[Node], *, backwards: bool) -> IndexMap:
    """Where the elements at one end of `chain` lie at the other."""
    view = IndexMap.of(rw.shape(chain[-1].outputs[0] if backwards else operand(chain[0])))
    for node in chain[::-1] if backwards else chain:
        view = undone(rw, node, view) if backwards else view.after(rw, node)
    return view


def _permutation(view: IndexMap, source: Sequence[Dim]) -> tuple[int, ...]:
    """The one that puts the axes of `view` in the order of its source."""
    others, units = view.nesting(), [axis for axis, size in enumerate(view.shape) if size == 1]
    # Unit axes can go anywhere. Where the source has its own, no view is needed afterwards.
    fits = len(source) == len(view.shape) and source.count(1) == len(units)
    return tuple(
        (units if size == 1 else others).pop(0) for size in (source if fits else view.shape)
    )
