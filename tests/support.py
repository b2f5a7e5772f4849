"""What many tests need: `graphopt.testing`, with a short name for its most used assertion."""

import os

from graphopt.testing import assert_preserves_meaning as optimized
from graphopt.testing import assert_same_outputs, normal, operators, parse, random_feeds, run

__all__ = [
    "assert_same_outputs",
    "normal",
    "operators",
    "optimized",
    "parse",
    "random_feeds",
    "run",
]

# Some tests import ONNX Runtime themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
