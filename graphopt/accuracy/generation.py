"""How far generated texts are from the original's, and what divergence a share of equal tokens
allows."""

from dataclasses import dataclass

import numpy as np

from graphopt.accuracy.metrics import divergence
from graphopt.base.types import Array

_CONTENDERS, _DRAWS, _HALVINGS = 32, 20_000, 14
_LEAST_NOISE, _MOST_NOISE = 1e-3, 2.0


@dataclass(frozen=True)
class ChangedText:
    prompt: str
    before: str
    after: str


@dataclass(frozen=True)
class Generation:
    """Greedy generation by `models` together.

    agreement: the share of the `tokens` at which they choose as the original does, after its text.
    unchanged: of the `texts`, those in which they do so throughout.
    """

    models: list[str]
    tokens: int
    agreement: float
    texts: int
    unchanged: int
    changed: ChangedText | None = None


def contenders(logits: Array) -> Array:
    """The largest of each row, which alone decide on the choice and on a divergence."""
    count = min(_CONTENDERS, logits.shape[1])
    return np.partition(logits, -count)[:, -count:]


def divergence_at(disagreement: float, logits: Array) -> float:
    """The divergence of the noise that changes this share of the choices among `logits`.

    Unlike changed choices, it can be seen in a few samples, and adds up over layers and models.
    """
    rows = np.resize(logits, (max(_DRAWS, len(logits)), logits.shape[1]))
    noise = np.random.default_rng(0).standard_normal(rows.shape)
    low, high = _LEAST_NOISE, _MOST_NOISE
    for _ in range(_HALVINGS):
        middle = (low * high) ** 0.5
        changed = np.mean((rows + middle * noise).argmax(1) != rows.argmax(1))
        low, high = (middle, high) if changed <= disagreement else (low, middle)
    total, count = divergence(rows, rows + low * noise)
    return max(total / max(count, 1), 1e-9)
