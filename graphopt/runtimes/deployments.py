"""All the runtimes that one run answers to."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import onnx_ir as ir

from graphopt.accuracy.budget import Budget
from graphopt.base.errors import UncheckedError
from graphopt.base.options import Options
from graphopt.check.claim import Side, Within
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Outcome, RuntimeCheck, Verdict
from graphopt.check.execute.context import base_seconds
from graphopt.runtimes.deployment import Deployment
from graphopt.runtimes.process import Missing, RuntimeProcess
from graphopt.runtimes.runtime import Installation

log = logging.getLogger("graphopt")

Question = Callable[[Deployment], RuntimeCheck]


class Runtimes:
    """Started by a `with` statement, so that a missing one is found before any work is done."""

    def __init__(
        self, installations: Sequence[Installation], options: Options, provider: str | None = None
    ) -> None:
        settings = {
            "threads": options.threads,
            "custom_ops": [str(Path(each).absolute()) for each in options.custom_ops],
            "provider": provider or "cpu",
        }
        self._unstarted = [RuntimeProcess(it, base_seconds(), **settings) for it in installations]
        self._stack = ExitStack()
        self.processes: list[RuntimeProcess] = []
        self.notes: list[str] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for process in self._unstarted:
                try:
                    self.processes.append(stack.enter_context(process))
                except Missing:
                    if not process.installation.is_optional:
                        raise
                    runtime = process.runtime
                    self.notes.append(
                        f"the result was not checked in {runtime.name}, which is not installed"
                        + f"; `{runtime.install}` adds it" * bool(runtime.install)
                    )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


class Deployments:
    """It remembers each runtime's latest answer."""

    def __init__(self, runtimes: Runtimes, reference: Callable[[], Reference]) -> None:
        self._processes, self._reference = runtimes.processes, reference
        self._answers: dict[Deployment, RuntimeCheck] = {}

    @cached_property
    def _all(self) -> list[Deployment]:
        return [Deployment(process, self._reference()) for process in self._processes]

    def rejections(self, question: Question) -> Iterator[tuple[Deployment, RuntimeCheck]]:
        for deployment in self._all:
            log.info("checking the model in %s", deployment.process)
            self._answers[deployment] = answer = question(deployment)
            if answer.verdict is Outcome.REJECTED:
                yield deployment, answer

    def explained(self, model: ir.Model) -> list[RuntimeCheck]:
        """The latest answers, which are about `model`."""
        return [each.explained(answer, model) for each, answer in self._answers.items()]

    def require_answers(self, checks: Sequence[RuntimeCheck]) -> None:
        """Raise if a runtime that the user named could not confirm the result."""
        for deployment, check in zip(self._answers, checks, strict=True):
            if not check and not deployment.process.installation.is_optional:
                raise UncheckedError(
                    f"{check.problem}; change that in the export, or add --allow-unchecked"
                )


def verify_deployed(
    so_far: Evidence, runtimes: Runtimes, reference: Reference, new: Side, budget: Budget | None
) -> Evidence:
    """`so_far`, with what each runtime makes of the whole model `new`."""
    assert new.path is not None
    question = partial(Deployment.equal, path=new.path.absolute())
    if budget is not None and reference.samples:
        within = Within(*reference.samples_at_hand(), budget)
        question = partial(Deployment.within, path=new.path.absolute(), within=within)
    deployments = Deployments(runtimes, lambda: reference)
    verdict = Verdict.REJECTED if list(deployments.rejections(question)) else Verdict.UNCHECKED
    checks = tuple(deployments.explained(new.model))
    problems = [check.problem for check in checks if check.verdict == str(verdict)]
    if problems and (so_far or verdict is Verdict.REJECTED):
        so_far = replace(so_far, verdict=verdict, reason=problems[0])
    return replace(so_far, runtimes=checks)
