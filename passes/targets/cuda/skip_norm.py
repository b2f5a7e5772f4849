"""A normalization fused with the residual sum before it. The sum stays available to others."""

from graphopt import (
    Decline,
    Node,
    Pass,
    Phase,
    Replacement,
    Rewriter,
    Value,
    const,
    op,
    optional,
    rule,
)
from graphopt.toolkit import ORT_DOMAIN

_SUM = op.Add("x", "skip", name="add")


@rule(op("GroupNorm", domain=ORT_DOMAIN)(op.Reshape("x", ..., name="view"), ..., name="norm"))
def group_norm_before_reshape(rw: Rewriter, x: Value, view: Node, norm: Node) -> Replacement:
    """GroupNorm treats all positions alike, so it can go before their regrouping, next to a sum."""
    before, after = rw.shape(x), rw.shape(norm.outputs[0])
    if len(before) != 4 or (before[0], before[-1]) != (after[0], after[-1]):
        return Decline("the Reshape does more than regroup positions")
    return rw.copy(view, rw.copy(norm, x).outputs[0]).outputs


@rule(op("GroupNorm", domain=ORT_DOMAIN)(_SUM, const(), const(), name="norm"))
def skip_group_norm(rw: Rewriter, x: Value, skip: Value, add: Node, norm: Node) -> Replacement:
    """contrib_ops/cuda/diffusion/group_norm.cc broadcasts over positions, never over the batch."""
    total = add.outputs[0]
    batch, *_, channels = shape = rw.shape(total)
    if rw.shape(x) != shape or rw.shape(skip) not in (shape, (batch, 1, 1, channels)):
        return Decline("the sum broadcasts in a way that the kernel does not")
    is_shared = rw.sole_consumer(total) is not norm
    inputs = [x, *norm.inputs[1:], _without_positions(rw, skip)]
    outputs = 2 if is_shared else 1
    fused = rw.node("SkipGroupNorm", *inputs, domain=ORT_DOMAIN, outputs=outputs, **norm.attributes)
    return _proposal(rw, fused, norm, total)


@rule(
    op.LayerNormalization(_SUM, const(), optional(const()), name="norm")
    | op.RMSNormalization(_SUM, const(), name="norm")
)
def skip_layer_norm(rw: Rewriter, x: Value, skip: Value, add: Node, norm: Node) -> Replacement:
    total = add.outputs[0]
    shape = rw.shape(total)
    if rw.shape(x) != shape or rw.shape(skip) != shape:
        return Decline("the sum broadcasts")
    if rw.attribute(norm, "axis") not in (-1, len(shape) - 1) or len(norm.outputs) > 1:
        return Decline("it normalizes more than the last axis, or its statistics are used")
    affine = [value for value in norm.inputs[1:] if value is not None]
    if any((rw.shape(value), rw.dtype(value)) != (shape[-1:], rw.dtype(x)) for value in affine):
        return Decline("its scale or shift is not a vector of the data's type")
    is_rms = norm.op_type == "RMSNormalization"
    is_shared = rw.sole_consumer(total) is not norm
    fused = rw.node(
        "SkipSimplifiedLayerNormalization" if is_rms else "SkipLayerNormalization",
        x,
        skip,
        *affine,
        domain=ORT_DOMAIN,
        outputs=4 if is_shared else 1,
        epsilon=float(rw.attribute(norm, "epsilon")),
    )
    for statistic in fused.outputs[1:3]:
        statistic.name = ""
    return _proposal(rw, fused, norm, total)


def _without_positions(rw: Rewriter, skip: Value) -> Value:
    """The kernel takes [N, C] as it is, which saves the node that made it [N, 1, 1, C]."""
    batch, *positions, channels = rw.shape(skip)
    found = rw.match(op("Reshape", "Unsqueeze")("rows", ...), skip) if positions == [1, 1] else None
    return found["rows"] if found and rw.shapes.shape(found["rows"]) == (batch, channels) else skip


def _proposal(rw: Rewriter, fused: Node, norm: Node, total: Value) -> Replacement:
    """The sum is the last output of `fused`, if that has more than one."""
    if reason := rw.target.objection(rw, fused):
        return Decline(
            f"{norm.op_type} [node stays|nodes stay] apart from [its|their] Add: {reason}",
            hint=True,
        )
    result, *others = fused.outputs
    return {norm.outputs[0]: result} | ({total: others[-1]} if others else {})


SKIP_NORM = Pass(
    "fuse-skip-norm",
    [group_norm_before_reshape, skip_group_norm, skip_layer_norm],
    description="Fuse a residual Add into the GroupNorm, LayerNorm or RMSNorm after it",
    phase=Phase.LAYOUT,
)
