"""The samples that lossy rewrites are fitted to, and those that they are judged on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from graphopt.accuracy.decoding import Decoder
from graphopt.accuracy.trial import SampleError, Trial
from graphopt.base.errors import InputError
from graphopt.ort.arrays import Feeds

_HOLD_OUT_EVERY = 4
_MOST_HELD_OUT = 16
_FLIPPED = 4


@dataclass(frozen=True)
class Split:
    """Samples, and the numbers of those in each part. `source` is as in `Accuracy`."""

    samples: Sequence[Feeds]
    source: str
    fitting: Sequence[int]
    held_out: Sequence[int]

    @classmethod
    def of(cls, samples: Sequence[Feeds], source: str) -> "Split":
        """Hold out every fourth sample, or fewer spread evenly. A lone sample serves twice."""
        count = len(samples)
        if count == 1:
            return cls(samples, "calibration" if source == "held-out" else source, [0], [0])
        every = min(count, max(_HOLD_OUT_EVERY, count // _MOST_HELD_OUT))
        held_out = range(every - 1, count, every)[:_MOST_HELD_OUT]
        return cls(samples, source, [at for at in range(count) if at not in held_out], held_out)


def with_every_branch(split: Split, trial: Trial, decoder: Decoder | None) -> Split:
    """Add a few samples with their flags the other way round, where the model takes that.

    A decoder's flag says that it has caches, so setting it means going on by a step.
    """

    def flipped(feeds: Feeds, name: str) -> Iterator[Feeds]:
        with suppress(SampleError):
            other = {**feeds, name: np.asarray(~feeds[name])}
            if decoder and other[name].all():
                outputs = trial.run_on(feeds, 0)
                other |= (decoder.following(feeds, outputs) or {}) | decoder.carried(feeds, outputs)
            trial.run_on(other, 0)
            yield other

    samples, fitting, held_out = list(split.samples), list(split.fitting), list(split.held_out)
    for part in (fitting, held_out):
        for feeds in [samples[at] for at in part[:_FLIPPED]]:
            for other in (o for n, x in feeds.items() if _is_flag(x) for o in flipped(feeds, n)):
                part.append(len(samples))
                samples.append(other)
    return Split(samples, split.source, fitting, held_out)


def _is_flag(content: object) -> bool:
    return isinstance(content, np.ndarray) and content.dtype == bool and content.size == 1


def require_numbers(samples: Sequence[Feeds]) -> None:
    """Minus infinity passes, since masks hold it."""
    for number, feeds in enumerate(samples, 1):
        for name, content in feeds.items():
            is_float = isinstance(content, np.ndarray) and content.dtype.kind == "f"
            if is_float and not (content < np.inf).all():
                raise InputError(
                    f"calibration sample {number} of {len(samples)} has NaN or infinity in "
                    f"'{name}'; remove or repair that sample"
                )
