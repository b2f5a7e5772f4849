"""The samples that lossy rewrites are fitted to, steered by, and judged on."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from graphopt.accuracy.decoding import Decoder
from graphopt.accuracy.runs import SampleError
from graphopt.accuracy.trial import Trial
from graphopt.base.errors import InputError, UncheckedError
from graphopt.ort.arrays import Feeds, fetch, is_float, size_of

_HOLD_OUT_EVERY = 4
_MOST_HELD_OUT = 16
_FLIPPED = 4


@dataclass(frozen=True)
class Split:
    """What passes and the search may see, and what is kept from them for the final figure.

    source: what the `unseen` samples are, as in `Accuracy`.
    fitting, held_out: numbers of `samples`. Both steer the search, and only the first are fitted.
    reserves: the numbers of the unseen samples, grouped by the branches that they take.
    unknown_ranges: the inputs of whose real values the samples say nothing.
    """

    samples: Sequence[Feeds]
    source: str
    fitting: Sequence[int]
    held_out: Sequence[int]
    reserves: Sequence[Sequence[int]]
    unknown_ranges: Sequence[str] = ()

    @classmethod
    def of(
        cls, samples: Sequence[Feeds], source: str, branches: Callable[[Feeds], Hashable]
    ) -> "Split":
        """Each part gets some of the samples that take the same `branches`."""
        groups = defaultdict(list)
        for number, feeds in enumerate(samples):
            groups[branches(feeds)].append(number)
        seen, reserves = zip(*map(_parted, groups.values()), strict=True)
        fitting, held_out = (sorted(chain(*part)) for part in zip(*map(_parted, seen), strict=True))
        is_short = source == "held-out" and any(len(group) == 1 for group in groups.values())
        return cls(samples, "calibration" if is_short else source, fitting, held_out, reserves)

    @property
    def unseen(self) -> list[int]:
        return list(chain(*self.reserves))

    def after_miss(self) -> "Split | None":
        """The split for another search, which half of the unseen samples steer too.

        The last of them serve both ends, and after that there is nothing more to learn.
        """
        if spare := [at for reserve in self.reserves for at in reserve[1::2]]:
            reserves = [reserve[::2] for reserve in self.reserves]
            return replace(self, held_out=[*self.held_out, *spare], reserves=reserves)
        if last := [at for at in chain(*self.reserves) if at not in self.held_out]:
            source = "steering" if self.source == "held-out" else self.source
            return replace(self, held_out=[*self.held_out, *last], source=source)
        return None

    def require_ranges(self, request: str) -> None:
        """Refuse a `request` to convert arithmetic on numbers of an unknown range."""
        if self.unknown_ranges:
            raise UncheckedError(
                f"{request} converts arithmetic, and made-up samples say nothing about the range "
                f"of the input '{self.unknown_ranges[0]}'; give real samples with --calibration "
                "or --inputs, or accept the risk with --allow-unchecked"
            )

    def with_flags_flipped(self, trial: Trial, decoder: Decoder | None) -> "Split":
        samples = list(self.samples)
        added = []
        for part in (self.fitting, self.held_out, chain(*self.reserves)):
            others = list(flipped([samples[at] for at in part], trial, decoder))
            added.append(range(len(samples), len(samples) + len(others)))
            samples += others
        return replace(
            self,
            samples=samples,
            fitting=[*self.fitting, *added[0]],
            held_out=[*self.held_out, *added[1]],
            reserves=[*self.reserves, added[2]],
        )


def _parted(numbers: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    """Set aside every fourth, or fewer spread evenly. A lone one is in both parts."""
    every = min(len(numbers), max(_HOLD_OUT_EVERY, len(numbers) // _MOST_HELD_OUT))
    aside = numbers[every - 1 :: every][:_MOST_HELD_OUT]
    return [at for at in numbers if at not in aside] or numbers, aside


def flags_of(feeds: Feeds) -> list[str]:
    arrays = ((name, item) for name, item in feeds.items() if isinstance(item, np.ndarray))
    return [name for name, item in arrays if item.dtype == bool and item.size == 1]


def flipped(samples: Sequence[Feeds], trial: Trial, decoder: Decoder | None) -> Iterator[Feeds]:
    """A few of the `samples` with each flag the other way round, where the model takes that.

    A decoder's flag says that it has caches, so setting it means going on by a step.
    """
    for feeds in samples[:_FLIPPED]:
        for name in flags_of(feeds):
            with suppress(SampleError):
                other = {**feeds, name: np.asarray(~feeds[name])}
                if decoder and other[name].all():
                    outputs = trial.run_on(feeds, 0)
                    other |= decoder.following(feeds, outputs) or {}
                    other |= decoder.carried(feeds, outputs)
                trial.run_on(other, 0)
                yield other


def multiplied(samples: Sequence[Feeds], seed: int) -> list[Feeds]:
    """More small made-up samples: the largest again, with its floats shuffled.

    A sample may give only one label, and a share of equal labels takes many to measure.
    """
    largest = max(samples, key=lambda feeds: sum(map(size_of, feeds.values())))
    floats = {name: item for name, item in largest.items() if is_float(item)}
    random = np.random.default_rng(seed)
    count = _HOLD_OUT_EVERY * _MOST_HELD_OUT - len(samples) if floats else 0
    shuffled = ({name: random.permuted(x) for name, x in floats.items()} for _ in range(count))
    return [*samples, *({**largest, **each} for each in shuffled)]


def require_numbers(samples: Sequence[Feeds]) -> None:
    """Minus infinity passes, since masks hold it."""
    for number, feeds in enumerate(samples, 1):
        for name, content in zip(feeds, map(fetch, feeds.values()), strict=True):
            if is_float(content) and not (content < np.inf).all():
                raise InputError(
                    f"calibration sample {number} of {len(samples)} has NaN or infinity in "
                    f"'{name}'; remove or repair that sample"
                )
