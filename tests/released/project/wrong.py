import graphopt
from graphopt import op, rule


@rule(op.Abs("x"))
def as_relu(rw, x):
    return rw.op.Relu(x)


@graphopt.hookimpl
def graphopt_passes():
    return [graphopt.Pass("wrong", [as_relu])]
