"""Assertions about what passes do to a model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx

from graphopt.api import Result, optimize
from graphopt.report.wording import describe_doubt, doubtful
from graphopt.rewrite.rule import Pass
from graphopt.testing.running import Feeds, assert_same_outputs, random_feeds


def assert_preserves_meaning(
    model: onnx.ModelProto, feeds: Feeds | None = None, **options: Any
) -> onnx.ModelProto:
    """Optimize with `options`: every proposal must be verified, and both models must agree.

    They are compared on `feeds`, or else on seeded inputs of two sizes. Returns the result.
    """
    return _checked(model, feeds, options).model


def assert_fires(
    subject: Pass | str,
    model: onnx.ModelProto,
    feeds: Feeds | None = None,
    *,
    times: int | None = None,
    **options: Any,
) -> onnx.ModelProto:
    """Run one pass, or an installed one by name: it must rewrite `model` and keep its meaning."""
    name, options = _alone(subject, options)
    result = _checked(model, feeds, options)
    count = sum(record.pass_name == name for record in result.report.rewrites)
    if times is None and count == 0:
        raise AssertionError(f"{name} did not fire; --log-level=DEBUG shows why its rules declined")
    if times is not None and count != times:
        raise AssertionError(f"{name} fired {count} times, not {times}")
    return result.model


def assert_does_not_fire(
    subject: Pass | str, model: onnx.ModelProto, *, because: str | None = None, **options: Any
) -> None:
    """Run one pass: it must propose nothing. A proposal that the checker rejects fails too.

    `because` must be part of a reason for which one of its rules declined, or "nothing matches".
    """
    name, options = _alone(subject, options)
    with _declines(name) as reasons:
        report = _optimized(model, options).report
    for record in report.rewrites:
        if record.pass_name == name:
            raise AssertionError(f"{name} fired: its rule {record.rule} was {record.verdict}")
    given = list(reasons) or ["nothing matches"]
    if because is not None and not any(because in reason for reason in given):
        raise AssertionError(f"{name} did not decline because {because!r}, but: {given}")


@contextmanager
def _declines(pass_name: str) -> Iterator[dict[str, None]]:
    """The reasons that `--debug` would show."""
    reasons: dict[str, None] = {}
    log = logging.getLogger("graphopt")
    level = log.level

    def listen(record: logging.LogRecord) -> bool:
        if getattr(record, "declined_by", None) == pass_name:
            reasons[vars(record)["reason"]] = None
        return True

    log.addFilter(listen)
    log.setLevel(logging.DEBUG)
    try:
        yield reasons
    finally:
        log.setLevel(level)
        log.removeFilter(listen)


def _alone(subject: Pass | str, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if isinstance(subject, str):
        return subject, {"passes": [subject]} | options
    plugins = [subject, *options.get("plugins", ())]
    return subject.name, {"passes": [subject.name]} | options | {"plugins": plugins}


def _optimized(model: onnx.ModelProto, options: dict[str, Any]) -> Result:
    result = optimize(model, **options)
    if result.report.problems:
        raise AssertionError("\n".join(result.report.problems))
    return result


def _checked(model: onnx.ModelProto, feeds: Feeds | None, options: dict[str, Any]) -> Result:
    result = _optimized(model, options)
    if records := doubtful(result.report):
        raise AssertionError("\n".join(map(describe_doubt, records)))
    samples = [feeds] if feeds else [random_feeds(model), random_feeds(model, (1, 8, 6), seed=1)]
    for sample in samples:
        assert_same_outputs(model, result.model, sample)
    return result
