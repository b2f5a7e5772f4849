"""Saying how far a long stage has come."""

import logging
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("graphopt")


def report(stage: str, done: int = 0, total: int = 0) -> None:
    """A stage without a name is not shown."""
    if stage:
        log.info(stage, extra={"progress": (done, total)})


def counting(stage: str, items: Collection[T]) -> Iterator[T]:
    for done, item in enumerate(items):
        report(stage, done, len(items))
        yield item
    if items:
        report(stage, len(items), len(items))
