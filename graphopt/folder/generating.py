"""Generating with the originals to get real samples, and holding other models to the same texts."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from graphopt.accuracy.budget import Budget
from graphopt.accuracy.generation import ChangedText, Generation, contenders
from graphopt.accuracy.measuring import by_budget
from graphopt.accuracy.scoring import Score, Scorer
from graphopt.base.errors import InputError, UncheckedError
from graphopt.base.progress import counting
from graphopt.base.types import Array
from graphopt.check.claim import Side
from graphopt.check.evidence import Evidence, Verdict
from graphopt.check.execute import programs
from graphopt.check.execute.context import Context
from graphopt.files import hub
from graphopt.files.load import ModelSource, load
from graphopt.files.own_file import own_file
from graphopt.files.raw import ports_of, spread
from graphopt.files.steps import STATES, STATES_MASK
from graphopt.folder.chains import Chain
from graphopt.folder.members import Member
from graphopt.graph.shapes import Shapes
from graphopt.ort import jobs
from graphopt.ort.arrays import Feeds, fetch, fetch_all
from graphopt.ort.generation import Generated, Generator, Stage
from graphopt.ort.session import RunError
from graphopt.ort.threads import CORES
from graphopt.ort.worker import WorkerError

LOGITS = "logits"
_keys = itertools.count(-1, -1)  # Those of trials count upwards.
_MOST_SAMPLES, _WHOLE_STEP_TOKENS = 96, 64


@dataclass(frozen=True)
class Recording:
    """What the originals made of one batch of prompts. Of the logits, only the largest are kept."""

    prompt: Feeds
    generated: Generated

    @property
    def states(self) -> tuple[Array, Array]:
        """The encoder's, and their mask."""
        first = self.generated.feeds[0]
        states = fetch(first[STATES])
        return states, fetch(first.get(STATES_MASK, np.ones(states.shape[:2], np.int64)))

    @property
    def opening(self) -> tuple[Array, Array]:
        """As many of the first tokens as are quickly predicted at once, and which are free."""
        count = max(_WHOLE_STEP_TOKENS // len(self.generated.tokens), 4)
        return self.generated.tokens[:, :count], self.generated.is_free[:, :count]


class Generating:
    """One chain at work. `RunError` means that its originals cannot generate."""

    def __init__(self, chain: Chain, context: Context) -> None:
        self.chain, self.context, self._rules = chain, context, chain.rules()

    @cached_property
    def _originals(self) -> dict[Member, Stage]:
        return {member: self._stage(member.path) for member in self.chain.members}

    def _stage(self, source: ModelSource) -> Stage:
        context, model = self.context, load(source)
        side = Side.whole(model, Shapes(model), own_file(source, model, context.scratch))
        context.allow_time_for(side)
        backend = replace(context.backend(), deployed=True)
        outputs = [value.name or "" for value in model.graph.outputs]
        return Stage(0, programs.measured(side, context), backend, ports_of(model), outputs)

    @contextmanager
    def generator(
        self, others: Mapping[Member, ModelSource] | None = None, timed_on: int | None = None
    ) -> Iterator[Generator]:
        """The chain with `others` in place of some originals. It may be `timed_on` some threads."""
        chain, others, stages = self.chain, others or {}, {}
        for member, original in self._originals.items():
            stage = self._stage(others[member]) if member in others else original
            backend = replace(stage.backend, threads=timed_on or CORES, spinning=bool(timed_on))
            stages[member] = replace(stage, key=next(_keys), backend=backend)
        encoder = stages[chain.encoder] if chain.encoder else None
        try:
            yield Generator(encoder, stages[chain.first], stages[chain.later], self._rules)
        except WorkerError as error:
            raise UncheckedError(f"generation cannot be measured: {error}") from None
        finally:
            for stage in stages.values():
                self.context.call(jobs.close, stage.key)

    def record(self, prompts: Sequence[Feeds]) -> list[Recording]:
        found = []
        with self.generator() as generator:
            for at, prompt in enumerate(counting("generating with the original", prompts)):
                kept = 0, 1 + at % 5, 6 + 7 * at % 26
                made = self.context.call(
                    generator.generate, prompt, None, kept, self.context.arrays
                )
                found.append(Recording(prompt, replace(made, logits=contenders(made.logits))))
        return found

    def samples(self, member: Member, recordings: Sequence[Recording]) -> list[dict[str, Any]]:
        """The real steps that `member` takes."""
        chain, found = self.chain, list[Feeds]()
        whole = Generator(
            None, self._originals[chain.first], self._originals[chain.later], self._rules
        )
        for at, recording in enumerate(recordings):
            first, *later = recording.generated.feeds.values()
            if chain.encoder and at % 3:  # One token would say little about a layer's inputs.
                first = whole.whole_step(*recording.states, recording.opening[0])
            found += [recording.prompt] * (member is chain.encoder)
            found += [first] * (member is chain.first) + later * (member is chain.later)
        return fetch_all(spread(found, _MOST_SAMPLES))

    def judge(
        self,
        others: Mapping[Member, ModelSource],
        prompts: Sequence[Feeds],
        budget: Budget,
        source: str,
    ) -> Evidence:
        """Each of `others` takes the original's tokens, and the others' states and caches."""
        score, call = Score(Scorer(budget, [LOGITS], None)), self.context.call
        are_unchanged: list[bool] = []
        changed = None
        with self.generator() as old, self.generator(others) as new:
            for prompt in counting("comparing what they generate", prompts):
                before = call(old.generate, prompt)
                try:
                    after = call(new.generate, prompt, before.tokens)
                    rows = np.nonzero(before.is_free.T)[1]
                    differing = rows[before.logits.argmax(1) != after.logits.argmax(1)]
                    if changed is None and differing.size:
                        texts = prompt, before, call(new.generate, prompt)
                        changed = self._changed(differing.min(), *texts)
                except (RunError, KeyError, ValueError) as error:
                    reason = f"it fails to generate where the original does: {error}"
                    return Evidence(Verdict.REJECTED, self.context.provider, reason)
                score.add([before.logits[:, None]], [after.logits[:, None]], False)
                are_unchanged += [row not in differing for row in range(len(before.tokens))]
        accuracy = score.accuracy(source, len(are_unchanged))
        [row], names = accuracy.outputs, [member.name for member in self.chain.members]
        counts = len(are_unchanged), sum(are_unchanged)
        generation = Generation(names, row.labels, row.agreement or 0.0, *counts, changed)
        return replace(by_budget(accuracy), provider=self.context.provider, generation=[generation])

    def _changed(self, row: int, prompt: Feeds, before: Generated, after: Generated) -> ChangedText:
        def text(tokens: Array) -> str:
            """Without a tokenizer, the numbers have to do."""
            if path := hub.beside(self.chain.first.model, *hub.TOKENIZER):
                with suppress(InputError), hub.processing(path.parent):
                    tokenizer = hub.processor("AutoTokenizer", path.parent)
                    return str(tokenizer.decode(tokens, skip_special_tokens=True)).strip()
            return " ".join(map(str, tokens))

        asked = text(prompt["input_ids"][row]) if "input_ids" in prompt else ""
        return ChangedText(asked, text(before.tokens[row]), text(after.tokens[row]))
