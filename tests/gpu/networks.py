"""A small network and some rules, for any GPU provider."""

from graphopt import op, rule
from tests.support import normal, parse


def residual_block():
    graph = """g (float[2,3,6,5] x) => (float[2,8,6,5] y) {
        a = Conv <pads = [1,1,1,1]> (x, w)
        b = BatchNormalization(a, k, k, k, variance)
        rows = Reshape(b, grouped)
        unit = InstanceNormalization(rows, ones, zeros)
        shape = Shape(b)
        z = Reshape(unit, shape)
        gate = Sigmoid(z)
        silu = Mul(z, gate)
        c = Conv(silu, v)
        y = Add(c, b)
    }"""
    return parse(
        graph,
        w=normal(8, 3, 3, 3),
        v=normal(8, 8, 1, 1),
        k=normal(8),
        variance=normal(8) ** 2 + 1,
        grouped=[0, 2, -1],
        ones=normal(2) ** 0,
        zeros=normal(2) * 0,
    )


@rule(op.Sigmoid("x"))
def wrong_sigmoid(rw, x):
    return rw.op.HardSigmoid(x)
