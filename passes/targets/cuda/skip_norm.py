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
    value,
)
from graphopt.toolkit import ORT_DOMAIN

from ...common.uses import free_to_round

_HINT = "residual normalization"
_GROUP_NORM = op("GroupNorm", domain=ORT_DOMAIN)
_IMAGES = ("batch", "_", "_", "channels")
_PIXELS = ("batch", "height", "width", "channels")


@rule(
    _GROUP_NORM(
        value("_", op.Reshape(value("x", shape=_IMAGES), ..., name="view"), shape=_IMAGES),
        ...,
        name="norm",
    )
)
def group_norm_before_reshape(rw: Rewriter, x: Value, view: Node, norm: Node) -> Replacement:
    """GroupNorm treats all positions alike, so it can go before their regrouping, next to a sum."""
    return rw.copy(view, rw.copy(norm, x).outputs[0]).outputs


# contrib_ops/cuda/diffusion/group_norm.cc broadcasts over positions, never over the batch. It takes
# [N, C] as it is, which saves the node that made it [N, 1, 1, C].
_FROM_ROWS = op("Reshape", "Unsqueeze")(value("skip", shape=("batch", "channels")), ...)
_FOR_EACH_IMAGE = value("_", _FROM_ROWS | "skip", shape=("batch", 1, 1, "channels"))
_IMAGE_SUM = op.Add(value("x", shape=_PIXELS), _FOR_EACH_IMAGE | value("skip", shape=_PIXELS))


@rule(_GROUP_NORM(value("total", _IMAGE_SUM), const(), const(), name="norm"), hint=_HINT)
def skip_group_norm(rw: Rewriter, x: Value, skip: Value, total: Value, norm: Node) -> Replacement:
    inputs, outputs = [x, *norm.inputs[1:], skip], 1 if rw.sole_consumer(total) is norm else 2
    fused = rw.node("SkipGroupNorm", *inputs, domain=ORT_DOMAIN, outputs=outputs, **norm.attributes)
    return _results(fused, norm, total)


_ROWS = ("*rows", "width")
_ROW_SUM = value("total", op.Add(value("x", shape=_ROWS), value("skip", shape=_ROWS)))
_VECTOR = const(shape=["width"])
_ROW_NORM = op("LayerNormalization", "RMSNormalization")


@rule(
    free_to_round(_ROW_NORM(_ROW_SUM, _VECTOR, optional(_VECTOR), axis=-1, name="norm")), hint=_HINT
)
def skip_layer_norm(rw: Rewriter, x: Value, skip: Value, total: Value, norm: Node) -> Replacement:
    if len(norm.outputs) > 1 or any(rw.dtype(each) != rw.dtype(x) for each in norm.inputs if each):
        return Decline("its statistics are used, or its scale has another type than the data")
    is_rms = norm.op_type == "RMSNormalization"
    fused = rw.node(
        "SkipSimplifiedLayerNormalization" if is_rms else "SkipLayerNormalization",
        x,
        skip,
        *norm.inputs[1:],
        domain=ORT_DOMAIN,
        outputs=1 if rw.sole_consumer(total) is norm else 4,
        epsilon=float(rw.attribute(norm, "epsilon")),
    )
    for statistic in fused.outputs[1:3]:
        statistic.name = ""
    return _results(fused, norm, total)


def _results(fused: Node, norm: Node, total: Value) -> dict[Value, Value]:
    """The sum is the last output of `fused`, if that has more than one."""
    result, *others = fused.outputs
    return {norm.outputs[0]: result} | ({total: others[-1]} if others else {})


SKIP_NORM = Pass(
    "fuse-skip-norm",
    [group_norm_before_reshape, skip_group_norm, skip_layer_norm],
    description="Fuse a residual Add into the GroupNorm, LayerNorm or RMSNorm after it",
    phase=Phase.LAYOUT,
)
