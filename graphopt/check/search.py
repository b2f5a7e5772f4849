"""Finding inputs on which a model runs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.check.domains import size_constants
from graphopt.check.model_job import Sample
from graphopt.check.probes import KINDS
from graphopt.check.sizing import LARGE, MEDIUM, ONES, SMALL, Sizes
from graphopt.check.synthesis import Synthesizer
from graphopt.graph.dataflow import nested
from graphopt.graph.shapes import Shapes
from graphopt.ort.arrays import Feeds, size_of
from graphopt.ort.worker import WorkerError

Probe = tuple[str, Feeds]
Run = Callable[[Sequence[Probe]], list[Sample | str]]
"""For each kind and its inputs: the sample, or why the model fails on them."""

_LIGHT_ELEMENTS = 1 << 17
_MAX_ELEMENTS = 1 << 24
_MAX_KEPT_BYTES = 1 << 30
_MAX_GUESSES = 400
_MAX_BRANCH_GUESSES = 60
_LARGEST_SIZE = 4096
_AT_ONCE = 4


class _Try(NamedTuple):
    sizes: Sizes
    kind: str
    feeds: Feeds


_Quest = Iterator[_Try]
"""Tries of which one is enough."""


class Search:
    """Collects samples: the given ones, then other sizes, branches and kinds of value.

    A `light` model is cheap to run, and gets every kind of probe and each size varied alone.
    """

    def __init__(
        self, model: ir.Model, shapes: Shapes, given: Sequence[Feeds], run: Run, seed: int
    ) -> None:
        self.obstacle = ""
        self._given, self._run = given, run
        self._maker = Synthesizer(model, shapes, given[0] if given else {}, seed)
        self._sizing = self._maker.sizing
        self._constants = size_constants(nested(model.graph), _LARGEST_SIZE)
        self._found: dict[_Quest, Sample | None] = {}

    @property
    def samples(self) -> list[Sample]:
        return list(filter(None, self._found.values()))

    @property
    def refused(self) -> int:
        return len(self._given) - sum(sample.kind == "given" for sample in self.samples)

    @property
    def has_footing(self) -> bool:
        """Whether the model has run: on a given sample, if there are any."""
        return self.refused < len(self._given) if self._given else bool(self.samples)

    def find(self, *, light: bool) -> None:
        base = self._sizing.read(self._given[0]) if self._given else self._guess()
        if base is None:
            return
        light = light and self._sizing.elements(base) <= _LIGHT_ELEMENTS
        around, has_several = self._sizing.around, len(self._sizing.symbols) > 1
        quests = [self._given_one(number, base) for number in range(len(self._given))]
        doubled = list(around(base, 2, [*self._sizing.thirds(base), *SMALL]))
        if light or next(around(base, 1, ONES)) != base:
            quests.append(self._tries(doubled, "varied"))
            smaller = [self._tries(around(base, 1, ONES), "signed")]
        else:
            # The sizes are at their least already, so one run can vary both size and values.
            unlike = [(doubled, "signed"), (doubled, "varied"), ([base], "signed")]
            quests.append(_one_after_another(self._tries(sizes, kind) for sizes, kind in unlike))
            smaller = []
        if light or has_several:
            smaller.append(self._tries(around(base, 3, MEDIUM if light else SMALL), "positive"))
        quests += smaller
        if has_several and not (self._given or light):
            quests.append(self._tries(around(base, 1, LARGE), "signed"))
        for values in self._maker.branch_values():
            guesses = itertools.islice(self._guesses(), _MAX_BRANCH_GUESSES)
            quests.append(self._tries(itertools.chain([base], guesses), "varied", values))
        working = self._pursue(quests)
        if not self.has_footing:
            raise InputError(
                f"the model does not run on the given inputs: {self.obstacle}; "
                "give inputs that it accepts, or leave out --inputs"
            )
        if light:
            small = next((working[quest] for quest in reversed(smaller) if quest in working), base)
            self._pursue([*self._each_size_varied(small), *self._each_kind(base, small)])

    def _given_one(self, number: int, sizes: Sizes) -> _Quest:
        yield _Try(sizes, "given", self._given[number])

    def _guess(self) -> Sizes | None:
        usual = (self._tries([s], kind) for s in self._guesses() for kind in ("signed", "positive"))
        first = next(self._guesses())
        unusual = (self._tries([first], kind, cautious=False) for kind in KINDS)
        quest = _one_after_another([*itertools.islice(usual, _MAX_GUESSES), *unusual])
        return self._pursue([quest]).get(quest)

    def _guesses(self) -> Iterator[Sizes]:
        return _distinct(self._sizing.guesses(self._constants[-12:], self._maker.rng))

    def _each_size_varied(self, base: Sizes) -> Iterator[_Quest]:
        beyond = max([32, *self._constants]) + 3
        variants = [
            [{**base, symbol: size} for size in choices]
            for symbol in self._sizing.symbols[:4]
            for choices in ((1,), (4, 2, 32), (beyond, 2 * base[symbol], 64))
        ]
        variants += [[dict.fromkeys(base, size)] for size in (4, beyond) if base]
        for choices in variants:
            light = [sizes for sizes in choices if self._sizing.elements(sizes) <= _LIGHT_ELEMENTS]
            yield self._tries(light, "signed")

    def _each_kind(self, base: Sizes, small: Sizes) -> Iterator[_Quest]:
        for sizes, kind in itertools.product((base, small), KINDS):
            bold = self._tries([sizes], kind, override=sizes is small, cautious=False)
            yield _one_after_another([bold, self._tries([sizes], kind)])

    def _tries(
        self,
        choices: Iterable[Sizes],
        kind: str,
        fixed: Feeds | None = None,
        *,
        override: bool = False,
        cautious: bool = True,
    ) -> _Quest:
        for sizes in _distinct(choices):
            if sum(size_of(sample.outputs) for sample in self.samples) > _MAX_KEPT_BYTES:
                return
            if self._sizing.elements(sizes) > _MAX_ELEMENTS:
                self.obstacle = self.obstacle or "its inputs are too large to make up"
                continue
            feeds = self._maker.feeds(sizes, kind, override=override, cautious=cautious)
            yield _Try(sizes, kind, {**feeds, **(fixed or {})})

    def _pursue(self, quests: Sequence[_Quest]) -> dict[_Quest, Sizes]:
        """Follow each quest to its first try that runs, a few at a time. Returns their sizes."""
        self._found |= dict.fromkeys(quests)
        working, waiting = {}, list(quests)
        while waiting:
            tries = {quest: t for quest in waiting[:_AT_ONCE] if (t := next(quest, None))}
            del waiting[:_AT_ONCE]
            for quest, result in self._results(tries):
                if isinstance(result, str):
                    self.obstacle = self.obstacle or result
                else:
                    self._found[quest], working[quest] = result, tries[quest].sizes
            waiting[:0] = [quest for quest in tries if quest not in working]
        return working

    def _results(self, tries: Mapping[_Quest, _Try]) -> Iterator[tuple[_Quest, Sample | str]]:
        probes = [(each.kind, each.feeds) for each in tries.values()]
        try:
            results: Iterable[Sample | str] = self._run(probes) if probes else []
        except WorkerError:
            if len(probes) == 1:
                raise
            # The tries before the one at fault are still good.
            results = (self._run([probe])[0] for probe in probes)
        return zip(tries, results, strict=True)


def _one_after_another(quests: Iterable[_Quest]) -> _Quest:
    return itertools.chain.from_iterable(quests)


def _distinct(choices: Iterable[Sizes]) -> Iterator[Sizes]:
    seen = set()
    for sizes in choices:
        if (key := tuple(sorted(sizes.items()))) not in seen:
            seen.add(key)
            yield sizes
