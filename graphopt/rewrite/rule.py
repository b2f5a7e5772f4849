"""Rules, and the passes that are made of them."""

import enum
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

from graphopt.base.options import Options
from graphopt.rewrite.pattern import Pattern, roots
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

    def __post_init__(self) -> None:
        if self.lossy:
            object.__setattr__(self, "phase", Phase.QUANTIZE)


def rule(pattern: Pattern) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule of a function that is called wherever `pattern` matches.

    The function takes a `Rewriter`, and then any of the pattern's names. It returns what replaces
    the outputs of the pattern's root, a mapping or a `Rewrite` for anything wider, or a `Decline`.
    Keyword-only parameters with defaults are the options of the pass.
    """
    roots(pattern)

    def decorate(function: Callable[..., Replacement]) -> Rule:
        formals = list(inspect.signature(function).parameters.values())[1:]
        parameters = tuple(each.name for each in formals if each.kind is not each.KEYWORD_ONLY)
        if unknown := [name for name in parameters if name not in pattern.names]:
            raise TypeError(f"{function.__name__} takes {unknown}, which its pattern does not bind")
        return Rule(function.__name__, pattern, function, parameters)

    return decorate


def graph_rule(function: Callable[[Rewriter], Iterator[Replacement]]) -> GraphRule:
    """Make a rule of a generator that looks at a whole graph, `rw.graph`, and yields proposals.

    Each is checked and committed before the generator resumes.
    """
    return GraphRule(function.__name__, function)
