"""Decomposed operators that ONNX Runtime fuses when it loads a model.

Where the opset has no operator for one of them, it stays as nodes. Folding its last scale or shift
into a neighbour would save a node, hide the pattern and make the model slower.
"""

from graphopt import Pattern, Rewriter, Value, const, constraint, op

_ROOT = op.Sqrt(op.Add)
_DIVIDED = op.Div("_", _ROOT) | op.Mul("_", op.Reciprocal(_ROOT) | op.Div(1, _ROOT))
_NORM_SCALE = op.Mul(_DIVIDED | op.Cast(_DIVIDED), const())
_GELU_GATE = op.Add(op("Erf", "Tanh"), 1)
_PARTS: Pattern = (
    _NORM_SCALE
    | op.Add(_NORM_SCALE, const())
    | _GELU_GATE
    | op.Mul(_GELU_GATE | op.Mul("_", _GELU_GATE), 0.5)
)


@constraint("it is part of a pattern that ONNX Runtime fuses")
def movable(rw: Rewriter, result: Value) -> bool:
    return rw.match(_PARTS, result) is None
