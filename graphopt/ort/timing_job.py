"""The job that times models against each other."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from timeit import timeit

from graphopt.ort.arrays import Stored, fetch
from graphopt.ort.session import Backend, Program, RunError, Session

_SAMPLE_SECONDS = 0.005
_CALIBRATION_SECONDS, _CALIBRATION_RUNS = 0.2, 10
_MAX_ROUNDS = 500


@dataclass(frozen=True)
class Entry:
    label: str
    path: str
    feeds: Mapping[str, Stored]


@dataclass(frozen=True)
class Timings:
    load_seconds: float
    run_seconds: list[float]


class Contender:
    """`timed` gives the mean seconds of so many runs of a model that has loaded and run once."""

    def __init__(self, timed: Callable[[int], float], load_seconds: float) -> None:
        self.timings, self._timed = Timings(load_seconds, []), timed
        # One interrupted run must not leave a model with shorter samples than the others.
        runs = [timed(1)]
        while sum(runs) < _CALIBRATION_SECONDS and len(runs) < _CALIBRATION_RUNS:
            runs.append(timed(1))
        self._repeats = math.ceil(_SAMPLE_SECONDS / min(runs))

    def take_sample(self) -> None:
        self.timings.run_seconds.append(self._timed(self._repeats))


def race(contenders: list[Contender], seconds: float, min_rounds: int) -> list[Timings]:
    """Run the models in turn for about `seconds`, with a different one first in each round."""
    deadline = time.perf_counter() + seconds
    for finished in range(_MAX_ROUNDS):
        if finished >= min_rounds and time.perf_counter() > deadline:
            break
        first = finished % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            contender.take_sample()
    return [contender.timings for contender in contenders]


def time_models(
    entries: Sequence[Entry], backend: Backend, seconds: float, min_rounds: int
) -> list[Timings]:
    return race([_loaded(entry, backend) for entry in entries], seconds, min_rounds)


def _loaded(entry: Entry, backend: Backend) -> Contender:
    feeds = {name: fetch(stored) for name, stored in entry.feeds.items()}
    try:
        start = time.perf_counter()
        session = Session(Program(entry.path), backend)
        load_seconds = time.perf_counter() - start
        is_bound = backend.provider == "cuda"
        run = session.bound(feeds, "cuda") if is_bound else partial(session.run, feeds)
        run()  # The first runs plan memory and pick kernels.
    except RunError as error:
        raise RunError(f"{entry.label} ({error})") from None
    return Contender(lambda repeats: timeit(run, number=repeats) / repeats, load_seconds)
