"""Wall time and peak memory of a command, with all the processes that it starts."""

import contextlib
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

SAMPLE_SECONDS = 0.02
# Listing children walks the whole process table, which would take CPU from the command.
SAMPLES_PER_LISTING = 10


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int


class CommandFailed(Exception):
    pass


def measure(command: Sequence[object], limit_seconds: float = 900, cache: object = None) -> Cost:
    """Run the command, with an empty cache unless a folder is given.

    Its memory is the largest sampled sum of resident sets.
    """
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        tempfile.TemporaryDirectory() as empty,
    ):
        own = {"ORT_DISABLE_TELEMETRY": "1", "GRAPHOPT_CACHE": str(cache or empty)}
        environment = os.environ | own
        # A checkout would be compiled at every start, beside peers that pip has compiled.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        start = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        peak = _watch(process, start + limit_seconds)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            last_line = log.read().strip().rpartition("\n")[2]
            raise CommandFailed(f"exit {process.returncode}: {last_line}")
    return Cost(seconds, peak)


def _watch(process: psutil.Popen, deadline: float) -> int:
    peak = 0
    while process.poll() is None:
        family = _family(process)
        if time.perf_counter() > deadline:
            _kill(family)
            process.wait()
            raise CommandFailed("ran past the time limit")
        for _ in range(SAMPLES_PER_LISTING):
            peak = max(peak, sum(map(_resident_bytes, family)))
            time.sleep(SAMPLE_SECONDS)
            if process.poll() is not None:
                break
    return peak


def _family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
