"""The lossy forms `float16`, `int4` and `int8`, and what they share.

layers          the nodes that hold weights
observing       what values hold on the samples
dialect         the quantized operators that a target takes
compensation    rounding whose errors cancel
reporting       what is said of a model that is left alone
"""
