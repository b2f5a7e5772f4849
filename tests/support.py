"""What many tests need: `graphopt.testing`, with a short name for its most used assertion."""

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
