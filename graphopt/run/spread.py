"""What a series of timings says, and how sure that is."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

# Fewer rounds allow no 95% interval for a median.
MIN_ROUNDS = 6

# Two sessions of one model differ by this much, from where their memory happens to lie.
_SESSION_NOISE = 0.02


@dataclass
class Speedup:
    """How many times as fast as the baseline a model ran, with a 95% confidence interval."""

    ratio: float
    low: float
    high: float
    within_noise: bool = field(init=False)

    def __post_init__(self) -> None:
        self.within_noise = self.low <= 1 <= self.high or abs(self.ratio - 1) < _SESSION_NOISE

    @property
    def is_gain(self) -> bool:
        return self.ratio > 1 and not self.within_noise

    @property
    def is_loss(self) -> bool:
        return self.ratio < 1 and not self.within_noise

    def __str__(self) -> str:
        remark = ", within noise" if self.within_noise else ""
        return f"{self.ratio:.2f}x ({self.low:.2f} to {self.high:.2f}{remark})"


def paired_speedup(baseline: Sequence[float], seconds: Sequence[float]) -> Speedup:
    """The median of the ratios within each round, from which drift in the machine cancels."""
    ratios = sorted(old / new for old, new in zip(baseline, seconds, strict=True))
    outside = _outside_interval(len(ratios))
    return Speedup(statistics.median(ratios), ratios[outside], ratios[-1 - outside])


def _outside_interval(count: int) -> int:
    """How many sorted samples lie below the 95% interval for their median, by the sign test."""
    ways = 0
    for below in range(count):
        ways += math.comb(count, below)
        if 40 * ways > 2**count:
            return max(below - 1, 0)
    return 0
