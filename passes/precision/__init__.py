"""Fewer bits within an accuracy budget: `float16`, `int4`, and here int8.

layers, chains      what can be quantized, and what can hand integers on
statistics          one pass over the calibration samples
grids, rounding     the levels of activations and of weights
recipes             one layer's numbers, and the error that they predict
dialect, drafting   the nodes that the target takes
cost, candidates    the form that each layer could take
trimming            which profiles are worth their time
shortcuts           the residual inputs that TensorRT wants in int8
quantize, reporting the rule, and what it says
"""

from graphopt import Pass
from graphopt.toolkit import form_rule

from .dialect import least_opset
from .quantize import quantize

INT8 = Pass(
    "int8",
    [form_rule(quantize, then_exact=True)],
    description="Quantize to int8 within the accuracy budget, if --int8 asks for it",
    needs=least_opset,
    lossy=True,
)
