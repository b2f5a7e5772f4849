"""Rules, and the passes that are made of them."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

import onnx_ir as ir

from graphopt.base.options import Options
from graphopt.graph.decline import Decline
from graphopt.rewrite.hints import hinted
from graphopt.rewrite.pattern.core import Pattern, parameters_of, roots
from graphopt.rewrite.pattern.values import Closed
from graphopt.rewrite.proposal import Replacement
from graphopt.rewrite.rewriter import Rewriter
from graphopt.rewrite.target import Target


class Phase(enum.IntEnum):
    """When a pass starts to run, so that an early one does not eat a later one's pattern.

    Once started, a pass runs in all later phases too.
    """

    CANONICALIZE = 1
    FUSE = 2
    FOLD = 3
    LAYOUT = 4
    QUANTIZE = 5


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    pattern: Pattern
    function: Callable[..., Replacement]
    parameters: tuple[str, ...]
    hint: str = ""

    def answers(self, rw: Rewriter, node: ir.Node) -> Iterator[Replacement]:
        """The answer to each match at `node`, and then why the pattern only nearly matched."""
        rw._misses.clear()
        for match in self.pattern.matches(rw, node.outputs[0]):
            try:
                answer = self.function(rw, **match.accept(rw, self.parameters))
            except Decline as decline:
                answer = decline
            yield hinted(rw, self.hint, answer, node) if self.hint else answer
        yield from map(Decline, list(rw._misses))


@dataclass(frozen=True, eq=False)
class GraphRule:
    name: str
    function: Callable[[Rewriter], Iterator[Replacement]]


@dataclass(frozen=True, eq=False)
class Pass:
    """Rules under a name by which users turn them on and off.

    needs: called before any work. It returns the least opset that the pass can serve the options
        with, or None, and raises `InputError` if it cannot serve them at all.
    lossy: its proposals need not be exact. It runs once, under a budget, after all other passes,
        and the precision search decides which of them land.
    once: it runs only in the first round of its phase, before later passes change what it reads.
    """

    name: str
    rules: Sequence[Rule | GraphRule]
    _: KW_ONLY
    description: str = ""
    phase: Phase = Phase.FUSE
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    needs: Callable[[Options, Target], int | None] | None = None
    lossy: bool = False
    once: bool = False

    def __post_init__(self) -> None:
        if self.lossy:
            object.__setattr__(self, "phase", Phase.QUANTIZE)


def rule(
    pattern: Pattern, *, exclusive: bool = False, hint: str = ""
) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule of a function that is called wherever `pattern` matches.

    The function takes a `Rewriter`, and then any of the pattern's names. It returns what replaces
    the outputs of the pattern's root, a mapping or a `Rewrite` for anything wider, or a `Decline`.
    Keyword-only parameters with defaults are the options of the pass.

    exclusive: only nodes of the match may read the values inside it.
    hint: what to call the pattern in the report, where the opset or the target rules out what the
        function drafts.
    """
    roots(pattern)
    whole = Closed(pattern) if exclusive else pattern

    def decorate(function: Callable[..., Replacement]) -> Rule:
        return Rule(function.__name__, whole, function, parameters_of(function, pattern), hint)

    return decorate


def graph_rule(function: Callable[[Rewriter], Iterator[Replacement]]) -> GraphRule:
    """Make a rule of a generator that looks at a whole graph, `rw.graph`, and yields proposals.

    Each is checked and committed before the generator resumes.
    """
    return GraphRule(function.__name__, function)
