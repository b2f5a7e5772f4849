"""Greedy generation, as a job for the worker, so that caches need not travel."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np

from graphopt.base.types import Array
from graphopt.files.steps import STATES, STATES_MASK, Port, present_of, step_feeds
from graphopt.ort.arrays import Feeds, fetch, store
from graphopt.ort.jobs import run_open
from graphopt.ort.session import Backend, Program, RunError


@dataclass(frozen=True)
class Stage:
    """A model whose session is kept under `key`."""

    key: int
    program: Program
    backend: Backend
    inputs: Mapping[str, Port]
    outputs: Sequence[str]

    def run(self, feeds: Feeds) -> dict[str, Any]:
        if missing := [name for name in self.inputs if name not in feeds]:
            raise RunError(f"generation has no value for the input '{missing[0]}'")
        typed = {name: np.asarray(fetch(feeds[name]), x.dtype) for name, x in self.inputs.items()}
        outputs = run_open(self.key, self.program, self.backend, self.program.named(typed))
        return dict(zip(self.outputs, outputs, strict=False))


@dataclass(frozen=True)
class Rules:
    """What `generation_config.json` says of greedy search.

    start: the token that the decoder of an encoder begins with.
    forced: the tokens that some steps have to give.
    banned, banned_first: those that no free step may give, and the first after the forced ones.
    """

    start: int
    pad: int
    ends: Sequence[int]
    forced: Mapping[int, int]
    banned: Sequence[int]
    banned_first: Sequence[int]
    steps: int

    def allowed(self, logits: Array, step: int) -> Array:
        """`logits` with the banned ones made the least."""
        is_first = step == max(self.forced, default=-1) + 1
        banned = [*self.banned, *(self.banned_first if is_first else ())]
        scores = logits.astype(np.float32)
        scores[:, [at for at in banned if at < scores.shape[1]]] = scores.min(1, keepdims=True)
        return scores


@dataclass(frozen=True)
class Generated:
    """
    tokens: the new ones, by text and step.
    is_free: where the model chose: the text had not ended, and no token was forced.
    logits: those of the free choices, step after step.
    feeds: the inputs of the steps that were to be kept.
    """

    tokens: Array
    is_free: Array
    logits: Array
    feeds: Mapping[int, Feeds]


@dataclass(frozen=True)
class Generator:
    """`first` and `later` may be one model."""

    encoder: Stage | None
    first: Stage
    later: Stage
    rules: Rules

    def generate(
        self,
        prompt: Feeds,
        given: Array | None = None,
        kept: Collection[int] = (),
        scratch: Path = Path(),
    ) -> Generated:
        """With `given` tokens it goes on from those, whatever it would have chosen."""
        rules, (tokens, mask, known) = self.rules, self._start(prompt)
        seen, begin, is_live = 0, tokens.shape[1], np.ones(len(tokens), bool)
        free, logits, feeds = [], [], {}
        stored: dict[int, tuple[Any, Any]] = {}
        for step in range(rules.steps if given is None else given.shape[1]):
            stage = self.later if step else self.first
            inputs = step_feeds(stage.inputs, tokens, mask, seen, known)
            if step in kept:  # An encoder's states are the same in each step, and stored once.
                stored |= {
                    id(x): (x, store(x, scratch)) for x in inputs.values() if id(x) not in stored
                }
                feeds[step] = {name: stored[id(x)][1] for name, x in inputs.items()}
            outputs = stage.run(inputs)
            last = outputs.pop("logits")
            scores = rules.allowed(last if last.ndim == 2 else last[:, -1], step)
            chosen = np.where(is_live, rules.forced.get(step, scores.argmax(1)), rules.pad)
            chosen = chosen if given is None else given[:, step]
            free.append(is_live & (step not in rules.forced))
            logits.append(scores[free[-1]])
            # A merged decoder gives empty caches for those that it leaves as they are.
            known |= {name: cache for name, cache in outputs.items() if cache.size}
            seen = tokens.shape[1] * any(map(present_of, self.later.inputs))
            tokens, mask = np.c_[tokens, chosen], np.c_[mask, np.ones_like(chosen)]
            if not (is_live := is_live & ~np.isin(chosen, rules.ends)).any():
                break
        return Generated(tokens[:, begin:], np.stack(free, 1), np.concatenate(logits), feeds)

    def time(self, prompt: Feeds, given: Array, repeats: int) -> float:
        return timeit(lambda: self.generate(prompt, given), number=repeats) / repeats

    def whole_step(self, states: Array, mask: Array, tokens: Array) -> dict[str, Any]:
        """The inputs on which an encoder's decoder predicts all of `tokens` at once."""
        text = np.c_[np.full(len(tokens), self.rules.start), tokens[:, :-1]]
        known = {STATES: states, STATES_MASK: mask}
        return step_feeds(self.first.inputs, text, np.ones_like(text), 0, known)

    def predictions(self, states: Array, mask: Array, tokens: Array, wanted: Array) -> Array:
        """The logits of a `whole_step`, at the `wanted` places."""
        return np.asarray(self.first.run(self.whole_step(states, mask, tokens))["logits"][wanted])

    def _start(self, prompt: Feeds) -> tuple[Array, Array, dict[str, Any]]:
        if self.encoder is None:
            tokens = prompt["input_ids"]
            return tokens, prompt.get("attention_mask", np.ones_like(tokens)), {}
        states = next(iter(self.encoder.run(prompt).values()))
        mask = prompt.get("attention_mask", np.ones(states.shape[:2], np.int64))
        tokens = np.full((len(states), 1), self.rules.start)
        return tokens, np.ones_like(tokens), {STATES: states, STATES_MASK: mask}
