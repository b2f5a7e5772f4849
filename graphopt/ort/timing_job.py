"""The job that times models against each other."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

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


class _Contender:
    def __init__(self, entry: Entry, backend: Backend) -> None:
        feeds = {name: fetch(stored) for name, stored in entry.feeds.items()}
        self._repeats = 1
        try:
            start = time.perf_counter()
            session = Session(Program(entry.path), backend)
            self.timings = Timings(time.perf_counter() - start, [])
            is_bound = backend.provider == "cuda"
            self._run = session.bound(feeds, "cuda") if is_bound else partial(session.run, feeds)
            self._run()  # The first runs plan memory and pick kernels.
        except RunError as error:
            raise RunError(f"{entry.label} ({error})") from None
        self._repeats = math.ceil(_SAMPLE_SECONDS / self._fastest_run())

    def take_sample(self) -> None:
        self.timings.run_seconds.append(self._time())

    def _fastest_run(self) -> float:
        """One interrupted run must not leave a model with shorter samples than the others."""
        runs = [self._time()]
        while sum(runs) < _CALIBRATION_SECONDS and len(runs) < _CALIBRATION_RUNS:
            runs.append(self._time())
        return min(runs)

    def _time(self) -> float:
        start = time.perf_counter()
        for _ in range(self._repeats):
            self._run()
        return (time.perf_counter() - start) / self._repeats


def time_models(
    entries: Sequence[Entry], backend: Backend, seconds: float, min_rounds: int
) -> list[Timings]:
    """Run the models in turn for about `seconds`, with a different one first in each round."""
    contenders = [_Contender(entry, backend) for entry in entries]
    deadline = time.perf_counter() + seconds
    for finished in range(_MAX_ROUNDS):
        if finished >= min_rounds and time.perf_counter() > deadline:
            break
        first = finished % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            contender.take_sample()
    return [contender.timings for contender in contenders]
