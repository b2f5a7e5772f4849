"""Steps with weights or windows."""

import math

import numpy as np

from graphopt.testing.generator.sketch import (
    ONE,
    Length,
    Sketch,
    Tensor,
    each,
    fixed,
    is_fixed,
)


def channels_of(x: Tensor) -> int | None:
    """The number of channels, if `x` is a batch of signals or images."""
    return x.shape[1][0] if x.rank in (3, 4) and is_fixed(x.shape[1]) else None


def _windows(length: Length, kernel: int, stride: int, padding: int) -> Length:
    return each(lambda n: (n + padding - kernel) // stride + 1, length)


def conv(s: Sketch, x: Tensor) -> Tensor | None:
    if not (channels := channels_of(x)):
        return None
    groups = s.pick([g for g in (1, 1, 2, channels) if channels % g == 0])
    filters, spatial = groups * s.between(1, 4 if groups < 3 else 1), x.rank - 2
    kernel, stride, dilation = s.pick([1, 3, 2]), s.pick([1, 1, 2]), s.pick([1, 1, 1, 2])
    before, after = s.pick([(0, 0), (kernel // 2, kernel // 2), (0, 1)])
    reach = dilation * (kernel - 1) + 1
    lengths = [_windows(length, reach, stride, before + after) for length in x.shape[2:]]
    pads: dict[str, object] = {"pads": [before] * spatial + [after] * spatial}
    if dilation == 1 and kernel >= stride and s.rarely():
        lengths = [_windows(length, 1, stride, 0) for length in x.shape[2:]]
        pads = {"auto_pad": s.pick(["SAME_UPPER", "SAME_LOWER"])}
    if min(map(min, lengths)) < 1:
        return None
    taps = (channels // groups, *[kernel] * spatial)
    weights = [s.weight(filters, *taps, scale=math.prod(taps) ** -0.5), s.weight(filters)]
    settings = {"strides": [stride] * spatial, "dilations": [dilation] * spatial, **pads}
    shape = (x.shape[0], fixed(filters), *lengths)
    return s.node("Conv", x, *weights[: 1 + s.either()], group=groups, to_shape=shape, **settings)


def conv_transpose(s: Sketch, x: Tensor) -> Tensor | None:
    if not (channels := channels_of(x)):
        return None
    groups, per_group = s.pick([g for g in (1, 2) if channels % g == 0]), s.between(1, 3)
    kernel, stride, crop = s.pick([(2, 2, 0), (4, 2, 1), (3, 1, 1), (3, 2, 0)])
    spatial = x.rank - 2
    lengths = [each(lambda n: (n - 1) * stride + kernel - 2 * crop, n) for n in x.shape[2:]]
    weight = s.weight(channels, per_group, *[kernel] * spatial, scale=channels**-0.5 / 2)
    weights = [weight, s.weight(groups * per_group)][: 1 + s.either()]
    settings = {"strides": [stride] * spatial, "pads": [crop] * 2 * spatial, "group": groups}
    shape = (x.shape[0], fixed(groups * per_group), *lengths)
    return s.node("ConvTranspose", x, *weights, to_shape=shape, **settings)


def pool(s: Sketch, x: Tensor) -> Tensor | None:
    if not channels_of(x):
        return None
    kind, spatial = s.pick(["AveragePool", "MaxPool"]), x.rank - 2
    if s.rarely(4):
        return s.node(f"Global{kind}", x, to_shape=(*x.shape[:2], *[ONE] * spatial))
    kernel, stride, padding = s.pick([3, 2]), s.pick([1, 2]), s.between(0, 1)
    lengths = [_windows(length, kernel, stride, 2 * padding) for length in x.shape[2:]]
    if min(map(min, lengths)) < 1:
        return None
    return s.node(
        kind,
        x,
        kernel_shape=[kernel] * spatial,
        strides=[stride] * spatial,
        pads=[padding] * 2 * spatial,
        count_include_pad=s.between(0, 1) if kind == "AveragePool" else None,
        to_shape=(*x.shape[:2], *lengths),
    )


def upsample(s: Sketch, x: Tensor) -> Tensor | None:
    if x.rank != 4 or s.opset < 11:
        return None
    factors = s.pick([(1, 1, 2, 2), (1, 1, 1, 3), (1, 2, 2, 1)])
    shape = tuple(each(int.__mul__, n, fixed(k)) for n, k in zip(x.shape, factors, strict=True))
    settings = s.pick(
        [
            {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
            {"mode": "linear"},
            {"mode": "nearest"},
        ]
    )
    no_roi = np.zeros(0, np.float32)
    return s.node("Resize", x, no_roi, np.array(factors, np.float32), to_shape=shape, **settings)


def batch_norm(s: Sketch, x: Tensor) -> Tensor | None:
    if x.rank < 2 or not is_fixed(x.shape[1]):
        return None
    statistics = [s.weight(x.shape[1][0], positive=position == 3) for position in range(4)]
    return s.node("BatchNormalization", x, *statistics, epsilon=s.pick([None, 0.1]))


def dense(s: Sketch, x: Tensor) -> Tensor | None:
    if not is_fixed(x.shape[-1]):
        return None
    width, units = x.shape[-1][0], s.pick([4, 2, 6, 1])
    shape = (*x.shape[:-1], fixed(units))
    weight = s.weight(width, units, scale=width**-0.5)
    if x.rank == 2 and s.either():
        bias = [s.weight(*s.pick([(units,), (1, units), ()]))] * (s.opset < 11 or s.either())
        flipped, factors = s.either(), {"alpha": s.pick([None, 0.5]), "beta": s.pick([None, -2.0])}
        weight = weight.T if flipped else weight
        return s.node("Gemm", x, weight, *bias, transB=int(flipped), to_shape=shape, **factors)
    result = s.node("MatMul", x, weight, to_shape=shape)
    return s.node("Add", result, s.weight(units)) if s.either() else result


STEPS = (
    conv,
    conv,
    conv,
    conv_transpose,
    pool,
    upsample,
    batch_norm,
    batch_norm,
    dense,
    dense,
    dense,
)
