"""Finding inputs on which a model runs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from graphopt.checking.domains import size_constants
from graphopt.checking.sizing import LARGE, MEDIUM, ONES, SMALL, Sizes
from graphopt.checking.synthesis import Synthesizer
from graphopt.errors import InputError
from graphopt.model.dataflow import nested
from graphopt.runtime.arrays import Array, size_of
from graphopt.runtime.model_job import Sample
from graphopt.runtime.probes import KINDS
from graphopt.runtime.session import LoadError, RunError
from graphopt.shapes import Shapes

Run = Callable[[str, Mapping[str, Any]], Sample]

_LIGHT_ELEMENTS = 1 << 17
_MAX_ELEMENTS = 1 << 24
_MAX_KEPT_BYTES = 1 << 30
_MAX_GUESSES = 400
_MAX_BRANCH_GUESSES = 60
_LARGEST_SIZE = 4096


class Search:
    """Collects samples: the given ones, then other sizes, branches and kinds of value.

    A `light` model is cheap to run, and gets every kind of probe and each size varied alone.
    """

    def __init__(
        self,
        model: ir.Model,
        shapes: Shapes,
        given: Sequence[Mapping[str, Any]],
        run: Run,
        seed: int,
    ) -> None:
        self.samples: list[Sample] = []
        self.obstacle = ""
        self.refused = 0
        self._given, self._run = given, run
        self._maker = Synthesizer(model, shapes, given[0] if given else {}, seed)
        self._sizing = self._maker.sizing
        self._constants = size_constants(nested(model.graph), _LARGEST_SIZE)

    def find(self, *, light: bool) -> None:
        base = self._run_given() if self._given else self._guess()
        if base is None:
            return
        light = light and self._sizing.elements(base) <= _LIGHT_ELEMENTS
        around = self._sizing.around
        self._first(around(base, 2, [*self._sizing.thirds(base), *SMALL]), "varied")
        small = self._first(around(base, 1, ONES), "signed") or base
        if light or len(self._sizing.symbols) > 1:
            small = self._first(around(base, 3, MEDIUM if light else SMALL), "positive") or small
        if not self._given and not light and len(self._sizing.symbols) > 1:
            self._first(around(base, 1, LARGE), "signed")
        for values in self._maker.branch_values():
            guesses = itertools.islice(self._guesses(), _MAX_BRANCH_GUESSES)
            self._first(itertools.chain([base], guesses), "varied", values)
        if light:
            self._vary_each_size(small)
            for number, kind in enumerate(KINDS * 2):
                sizes = base if number < len(KINDS) else small
                if not self._try(sizes, kind, override=sizes is small, cautious=False):
                    self._try(sizes, kind)

    def _run_given(self) -> Sizes:
        for feeds in self._given:
            self.refused += not self._keep("given", feeds)
        if not self.samples:
            raise InputError(
                f"the model does not run on the given inputs: {self.obstacle}; "
                "give inputs that it accepts, or leave out --inputs"
            )
        return self._sizing.read(self._given[0])

    def _guess(self) -> Sizes | None:
        tries = ((sizes, kind) for sizes in self._guesses() for kind in ("signed", "positive"))
        for sizes, kind in itertools.islice(tries, _MAX_GUESSES):
            if self._try(sizes, kind):
                return sizes
        sizes = next(self._guesses())
        return sizes if any(self._try(sizes, kind, cautious=False) for kind in KINDS) else None

    def _guesses(self) -> Iterator[Sizes]:
        return _distinct(self._sizing.guesses(self._constants[-12:], self._maker.rng))

    def _vary_each_size(self, base: Sizes) -> None:
        beyond = max([32, *self._constants]) + 3
        for symbol in self._sizing.symbols[:4]:
            for choices in ((1,), (4, 2, 32), (beyond, 2 * base[symbol], 64)):
                variants = ({**base, symbol: size} for size in choices)
                self._first(
                    (v for v in variants if self._sizing.elements(v) <= _LIGHT_ELEMENTS), "signed"
                )
        for size in (4, beyond):
            variant = dict.fromkeys(base, size)
            if base and self._sizing.elements(variant) <= _LIGHT_ELEMENTS:
                self._try(variant, "signed")

    def _first(
        self, choices: Iterable[Sizes], kind: str, fixed: Mapping[str, Array] | None = None
    ) -> Sizes | None:
        return next((sizes for sizes in _distinct(choices) if self._try(sizes, kind, fixed)), None)

    def _try(
        self,
        sizes: Sizes,
        kind: str,
        fixed: Mapping[str, Array] | None = None,
        *,
        override: bool = False,
        cautious: bool = True,
    ) -> bool:
        if sum(size_of(sample.outputs) for sample in self.samples) > _MAX_KEPT_BYTES:
            return False
        if self._sizing.elements(sizes) > _MAX_ELEMENTS:
            self.obstacle = self.obstacle or "its inputs are too large to make up"
            return False
        feeds = self._maker.feeds(sizes, kind, override=override, cautious=cautious)
        return self._keep(kind, {**feeds, **(fixed or {})})

    def _keep(self, kind: str, feeds: Mapping[str, Any]) -> bool:
        try:
            self.samples.append(self._run(kind, feeds))
        except LoadError:
            raise
        except RunError as error:
            self.obstacle = self.obstacle or str(error)
            return False
        return True


def _distinct(choices: Iterable[Sizes]) -> Iterator[Sizes]:
    seen = set()
    for sizes in choices:
        if (key := tuple(sorted(sizes.items()))) not in seen:
            seen.add(key)
            yield sizes
