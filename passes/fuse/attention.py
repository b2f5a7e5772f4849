"""Attention, with as much of the head split, head merge and key-value cache as it can take in."""

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, cast

from graphopt import (
    DataType,
    Decline,
    Node,
    Pass,
    Replacement,
    Rewriter,
    Value,
    exclusive,
    followed_by,
    op,
    rule,
    value,
)
from graphopt.toolkit import ORT_DOMAIN, REARRANGEMENTS, IndexMap, exact_quotient, operand

from ..common.permutation import inverse, permute
from ..common.reshaping import Shape, reshaped, vector
from .causal import is_causal
from .cores import FUSED_TYPES, data_readers, measurements, require_elements
from .heads import PACKED, SPLIT, Form, Heads, Operand, ancestors, find_heads, shape_in
from .hidden_scores import Zeroing, find_zeroing
from .masks import draft_bias, draft_mask, require_expressible
from .queries import SCALE_QUERIES, objection_to_scaling
from .scores import Core, attention_core

_MERGING = op(*REARRANGEMENTS)(exclusive("previous"), ...) | op.Cast(
    exclusive(value("previous", dtype=DataType.FLOAT))
)
_MERGED = followed_by("_", _MERGING, name="path", nearest_first=True)
_APPENDED = op.Concat("_", value(shape=("batch", "heads", ...)), axis=2, name="concat")


class _Keys(NamedTuple):
    """The keys or the values of this step, and the Concat that appends them to a cache, if any."""

    new: Heads
    cache: Node | None = None
    factor: float = 1.0
    cost: int = 0
    after_cache: tuple[Node, ...] = ()


@dataclass(frozen=True)
class _Plan:
    """One way to write the operator. Its cost is the change in nodes outside the core."""

    form: Form
    query: Heads
    key: _Keys
    value: _Keys
    result: Value
    cost: int
    zeroing: Zeroing

    @property
    def pasts(self) -> list[Value]:
        return [operand(keys.cache) for keys in (self.key, self.value) if keys.cache]

    @property
    def copies(self) -> int:
        """Transposes of keys and values. A cache or an encoder's states may be far longer than the
        queries, so to copy them costs more than any node that it would save."""
        return sum(not keys.new.lies_as(self.form) for keys in (self.key, self.value))

    @property
    def sized(self) -> list[Value]:
        """Values from which sizes can be read before the operator runs."""
        operands = (self.query, self.key.new, self.value.new)
        return [*(held.ancestor.value for held in operands), *self.pasts]

    def operands(self, rw: Rewriter, core: Core) -> list[Value]:
        held = (self.query, self.key.new, self.value.new)
        query, key, values = (each.draft(rw, self.form, self.sized) for each in held)
        return [*self.zeroing.draft(rw, query, key, self.score_sizes(rw, core), self.sized), values]

    def score_sizes(self, rw: Rewriter, core: Core) -> Shape:
        return (*self.query.sizes[:3], core.key.shape(rw)[-2])

    def scale(self, core: Core) -> float:
        return core.scores.scale * self.query.ancestor.factor * self.key.factor

    def relative_scale(self, rw: Rewriter, core: Core) -> float:
        """The scale over the usual 1 / sqrt(depth); exactly 1 if that is all but for rounding."""
        ratio = self.scale(core) * math.sqrt(cast(int, self.query.sizes[3]))
        return 1.0 if abs(ratio - 1) <= 2 * float(rw.dtype(self.result).eps) else ratio


@rule(attention_core("core"), hint="attention")
def attention(rw: Rewriter, core: Core) -> Replacement:
    require_expressible(rw, core.scores)
    require_elements(rw, (*core.query.shape(rw), *core.key.shape(rw)))
    plans = sorted(_plans(rw, core), key=lambda plan: (plan.copies, plan.cost))
    if not plans:
        return Decline("its operands do not come as batches of heads of one type")
    for plan, fused, result in _drafts(rw, core, plans):  # noqa: B007
        if not rw.target.objection(rw, fused):
            break
    replace = {plan.result: reshaped(rw, result, rw.shape(plan.result), plan.sized)}
    for keys, present in zip((plan.key, plan.value), fused.outputs[1:], strict=False):
        if keys.cache:
            replace[keys.cache.outputs[0]] = present
    return replace | _measured_elsewhere(rw, core, plan)


def _drafts(rw: Rewriter, core: Core, plans: list[_Plan]) -> Iterator[tuple[_Plan, Node, Value]]:
    """The ways to write it, the fastest first. Some kernels do not broadcast a bias."""
    if rw.target.writes(f"{ORT_DOMAIN}::MultiHeadAttention"):
        suited = [plan for plan in plans if _suits_multi_head(rw, core, plan, plans[0])]
        for plan, whole_axes in itertools.product(suited, (2, 4)):
            with suppress(Decline):
                yield plan, *_draft_multi_head(rw, core, plan, whole_axes)
    for plan in plans:
        yield plan, (fused := _draft(rw, core, plan)), fused.outputs[0]


def _suits_multi_head(rw: Rewriter, core: Core, plan: _Plan, best: _Plan) -> bool:
    """It has no cap and no shared heads. The standard one is left to do caches and causal masks,
    and operands that would have to be rearranged first."""
    if (
        plan.form != PACKED
        or plan.copies > best.copies
        or core.scores.softcap
        or plan.pasts
        or plan.query.sizes[1] != plan.key.new.sizes[1]
    ):
        return False
    if not all(isinstance(held.sizes[3], int) for held in (plan.query, plan.value.new)):
        return False
    if (
        rw.dtype(plan.result) != DataType.FLOAT
        and not core.scores.masks
        and plan.relative_scale(rw, core) > 1
    ):
        return False  # The scaled queries might overflow.
    is_better_served = plan.cost > best.cost or best.pasts or _is_causal(rw, core, plan)
    return rw.opset < 23 or not is_better_served


def _draft_multi_head(rw: Rewriter, core: Core, plan: _Plan, whole_axes: int) -> tuple[Node, Value]:
    query, key, values = plan.operands(rw, core)
    bias, shown = draft_bias(rw, core, plan.score_sizes(rw, core), plan.sized, whole_axes)
    # Without a bias, one of CUDA's float16 kernels takes the usual scale, whatever is asked for.
    ratio = 1.0 if bias else plan.relative_scale(rw, core)
    fused = rw.node(
        "MultiHeadAttention",
        *(query if ratio == 1 else rw.op.Mul(query, ratio), key, values, None, None, bias),
        domain=ORT_DOMAIN,
        num_heads=plan.query.sizes[1],
        scale=plan.scale(core) / ratio,
    )
    return fused, fused.outputs[0] if shown is None else rw.op.Mul(fused.outputs[0], shown)


def _is_causal(rw: Rewriter, core: Core, plan: _Plan) -> bool:
    return not plan.pasts and is_causal(rw, core.scores.masks, plan.score_sizes(rw, core))


def _plans(rw: Rewriter, core: Core) -> Iterator[_Plan]:
    heads, zeroing = _head_count(rw, core), find_zeroing(rw, core)
    leading = rw.shape(core.scores.product.outputs[0])[:-2]
    queries = [h for h in find_heads(rw, core.query, leading, heads) if h.sizes[1] == heads]
    keys = find_heads(rw, core.key, leading, heads)
    values = find_heads(rw, core.value, core.output.shape(rw)[:-2], heads)

    @functools.cache
    def operands(form: Form, dtype: DataType) -> list[tuple[Heads, _Keys, _Keys, int]]:
        typed = [h for h in queries if rw.dtype(h.ancestor.value) == dtype]
        if not typed or not _computes_in(rw, core, dtype):
            return []
        query = min(typed, key=lambda h: h.cost(rw, form))
        cost = query.cost(rw, form)
        pairs = itertools.product(_keys(rw, keys, form, dtype), _keys(rw, values, form, dtype))
        return [
            (query, k, v, cost + k.cost + v.cost)
            for k, v in pairs
            if _belong_together(k, v) and not (zeroing.keys and k.cache)
        ]

    for form in (PACKED, SPLIT):
        for result, absorbed in _results(rw, core, form, heads):
            for query, k, v, cost in operands(form, rw.dtype(result)):
                yield _Plan(form, query, k, v, result, cost - absorbed, zeroing)


def _head_count(rw: Rewriter, core: Core) -> int:
    """Where batch and heads share an axis, the heads are what the queries were split into."""
    for shape in map(rw.shape, core.scores.stages):
        if len(shape) >= 4:
            return shape[-3] if isinstance(shape[-3], int) and shape[-3] else 1
    matrices, depth = math.prod(core.query.shape(rw)[:-2]), core.query.shape(rw)[-1]
    for ancestor in reversed(list(ancestors(rw, core.query.value))):
        heads = exact_quotient(math.prod(rw.shape(ancestor.value)[-1:]), depth)
        if isinstance(heads, int) and heads and exact_quotient(matrices, heads) is not None:
            return heads
    return 1


def _computes_in(rw: Rewriter, core: Core, dtype: DataType) -> bool:
    """Whether an operator of `dtype` keeps the range of the scores, and rounds them alike."""
    inner = set(map(rw.dtype, [*core.inner_values, core.output.value]))
    scores = {core.scores.product.outputs[0], *(mask.at for mask in core.scores.masks)}
    is_alike = set(map(rw.dtype, scores)) == {dtype}
    return dtype in FUSED_TYPES and inner <= {dtype, DataType.FLOAT} and is_alike


def _results(rw: Rewriter, core: Core, form: Form, heads: int) -> Iterator[tuple[Value, int]]:
    """Values after the core that lie as the operator writes them, and the nodes that saves."""
    *leading, length, depth = core.output.shape(rw)
    sizes = (math.prod(leading) // heads, heads, length, depth)
    with suppress(Decline):
        view = IndexMap.of(permute(sizes, form)).transposed(form)
        view = view.reshaped(core.output.shape(rw)).transposed(inverse(core.output.axes))
        for found in rw.matches(_MERGED, core.output.value):
            *_, result = (path := found["path"]).values
            view = view.after(rw, path.nodes[-1]) if path.nodes else view
            if view.is_in_order:
                yield result, len(path.nodes) - (rw.shape(result) != shape_in(form, sizes))


def _keys(rw: Rewriter, found: list[Heads], form: Form, dtype: DataType) -> Iterator[_Keys]:
    for held in found:
        if rw.dtype(held.ancestor.value) != dtype:
            continue
        yield _Keys(held, None, held.ancestor.factor, held.cost(rw, form))
        if (concat := _cache_update(rw, held)) is not None:
            appended = Operand(operand(concat, 1), SPLIT)
            for new in find_heads(rw, appended, held.sizes[:2], rw.shape(appended.value)[1]):
                is_plain = new.ancestor.factor == 1 and rw.dtype(new.ancestor.value) == dtype
                is_there = not rw.shapes.may_be_empty(new.sizes[2], rw.graph)
                if is_plain and is_there and new.sizes[1] == held.sizes[1]:
                    cost = held.cost(rw, SPLIT) - 1 + new.cost(rw, form)
                    yield _Keys(new, concat, held.ancestor.factor, cost, held.ancestor.chain)


def _cache_update(rw: Rewriter, held: Heads) -> Node | None:
    """The Concat that makes `held`. No other node may need its data: it might feed the mask."""
    whole = held.ancestor.value
    if held.nesting != tuple(sorted(held.nesting)) or rw.shape(whole) != held.sizes:
        return None
    if data_readers(whole) - whole.is_graph_output() != 1 or not held.is_private:
        return None
    found = rw.match(_APPENDED, whole) if whole.graph is rw.graph else None
    return found["concat"] if found and (found["batch"], found["heads"]) == held.sizes[:2] else None


def _belong_together(keys: _Keys, values: _Keys) -> bool:
    is_cached_alike = (keys.cache is None) == (values.cache is None)
    return is_cached_alike and values.factor == 1 and keys.new.sizes[:3] == values.new.sizes[:3]


def _draft(rw: Rewriter, core: Core, plan: _Plan) -> Node:
    scores, pasts, sized = core.scores, plan.pasts, plan.sized
    sizes, causal = plan.score_sizes(rw, core), _is_causal(rw, core, plan)
    is_packed, precision = plan.form == PACKED, rw.dtype(core.weights[0])
    (query, *others), scale = plan.operands(rw, core), plan.scale(core)
    is_wanted = SCALE_QUERIES.name in rw.passes and rw.dtype(plan.result) == DataType.FLOAT
    if is_wanted and not objection_to_scaling(sizes[2], sizes[3], scale):
        query, scale = rw.op.Mul(query, scale), 1.0
    return rw.node(
        "Attention",
        query,
        *others,
        None if causal else draft_mask(rw, core, sizes, sized),
        *pasts,
        outputs=1 + len(pasts),
        q_num_heads=plan.query.sizes[1] if is_packed else None,
        kv_num_heads=plan.key.new.sizes[1] if is_packed else None,
        scale=scale,
        softcap=scores.softcap or None,
        is_causal=1 if causal else None,
        softmax_precision=None if precision == rw.dtype(plan.result) else int(precision),
    )


def _measured_elsewhere(rw: Rewriter, core: Core, plan: _Plan) -> dict[Value, Value]:
    """New ways to the shapes of values that the operator takes in. The mask may need them."""
    inner = list(core.inner_values)
    for keys in (plan.key, plan.value):
        if keys.cache:
            inner += [node.outputs[0] for node in (keys.cache, *keys.after_cache)]
    shapes = [node.outputs[0] for each in inner for node in measurements(each)]
    measured = {old: vector(rw, rw.shapes.contents(old) or (), plan.sized) for old in shapes}
    for old, new in measured.items():
        for draft, position in [use for use in old.uses() if use.node.graph is None]:
            draft.replace_input_with(position, new)
    return measured


ATTENTION = Pass(
    "fuse-attention",
    [attention],
    description="Write Attention for a Softmax between two matrix products (opset 23)",
)
