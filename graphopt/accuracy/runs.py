"""What the worker does for a trial. Working on the outputs there spares sending them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from graphopt.base.errors import InputError
from graphopt.ort.arrays import Feeds
from graphopt.ort.jobs import keep_open, run_open
from graphopt.ort.session import Backend, Program, RunError
from graphopt.ort.threads import side_by_side

T = TypeVar("T")
R = TypeVar("R")

Run = Callable[[Feeds], Sequence[Any]]


class SampleError(InputError):
    def __init__(self, sample: int, cause: str) -> None:
        super().__init__(sample, cause)
        self.sample, self.cause = sample, cause

    def __str__(self) -> str:
        return f"the model fails on sample {self.sample + 1} ({self.cause}); remove or repair it"


def on_each(
    key: int,
    program: Program,
    backend: Backend,
    task: Callable[[Run, T], R],
    items: Mapping[int, T],
) -> list[R]:
    """`task` for the item of each sample, in the session that is kept under `key`."""
    session = keep_open(key, program, backend)

    def run(sample: int, feeds: Feeds) -> list[Any]:
        try:
            return run_open(key, program, backend, program.named(feeds))
        except RunError as error:
            raise SampleError(sample, str(error)) from None

    return list(
        side_by_side(lambda at: task(partial(run, at), items[at]), items, session.concurrency)
    )


def once(run: Run, feeds: Feeds) -> list[Any]:
    return list(run(feeds))
