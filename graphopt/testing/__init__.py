"""Helpers for testing passes. Plain runs in ONNX Runtime are the judge, not graphopt's checker.

`graphopt.testing.strategies` generates models for hypothesis.
"""

from graphopt.testing.assertions import (
    assert_does_not_fire,
    assert_fires,
    assert_preserves_meaning,
)
from graphopt.testing.models import normal, operators, parse
from graphopt.testing.running import assert_same_outputs, random_feeds, run

__all__ = [
    "assert_does_not_fire",
    "assert_fires",
    "assert_preserves_meaning",
    "assert_same_outputs",
    "normal",
    "operators",
    "parse",
    "random_feeds",
    "run",
]
