"""Running a model on sample after sample."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace as changed
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from graphopt.accuracy import runs
from graphopt.accuracy.decoding import Step
from graphopt.accuracy.scoring import Scorer, Tally
from graphopt.base.errors import CheckError, UncheckedError
from graphopt.check.execute.context import Context
from graphopt.ort import jobs
from graphopt.ort.arrays import Feeds
from graphopt.ort.session import LoadError, Program
from graphopt.ort.threads import CORES
from graphopt.ort.worker import WorkerError

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = min(CORES, 2)
"""Samples that run side by side. Each holds inner values of its own."""

_keys = itertools.count()


class Trial:
    """A session, open from its first run to the end of a `with` statement.

    Random operators repeat their draws.
    """

    def __init__(
        self,
        context: Context,
        program: Program,
        samples: Sequence[Feeds] | Mapping[int, Feeds],
        *,
        deployed: bool = True,
    ) -> None:
        self._context, self._program, self.samples = context, program, samples
        backend = context.backend(threads=CORES, concurrency=AT_ONCE)
        self._backend = changed(backend, deployed=deployed, spinning=False)
        self._key, self._is_open = next(_keys), False

    @cached_property
    def digest(self) -> bytes:
        """Of all that it computes with."""
        program, file = self._program, self._program.file
        content = (self._context.content_of(Path(file)), program.random) if file else program
        return self._context.recall.digest((content, self._backend))

    def loads(self) -> bool:
        with suppress(CheckError, UncheckedError):
            return not self._call(runs.once, {})
        return False

    def run(self, sample: int) -> list[Any]:
        """The values on one sample."""
        return self.run_on(self.samples[sample], sample)

    def run_on(self, feeds: Feeds, sample: int) -> list[Any]:
        """The same for `feeds` that follow from a sample."""
        return self._call(runs.once, {sample: feeds})[0]

    def each(self, task: Callable[[runs.Run, T], R], items: Mapping[int, T]) -> Iterator[R]:
        """`task` in the worker, for the item of each sample. A few run ahead."""
        waiting = iter(items.items())
        while some := dict(itertools.islice(waiting, AT_ONCE)):
            yield from self._call(task, some)

    def tallies(self, scorer: Scorer, expected: Mapping[int, Sequence[Step]]) -> Iterator[Tally]:
        if scorer.budget.metric is None:
            return self.each(scorer.tally, expected)
        return (
            scorer.tally(partial(self.run_on, sample=at), steps) for at, steps in expected.items()
        )

    def _call(self, task: Callable[[runs.Run, T], R], items: Mapping[int, T]) -> list[R]:
        self._is_open = True
        try:
            return self._context.call(
                runs.on_each, self._key, self._program, self._backend, task, items
            )
        except LoadError as error:
            raise CheckError(f"ONNX Runtime cannot load the lossy model: {error}") from None
        except WorkerError as error:
            raise UncheckedError(f"accuracy cannot be measured: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_open:
            self._context.call(jobs.close, self._key)
        self._is_open = False
