"""What a rule answers: a rewrite, or the reason why there is none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.graph.builder import Builder, detach
from graphopt.graph.change import Change, can_become_output, is_draft, is_used
from graphopt.graph.dataflow import nested, reads, upstream
from graphopt.graph.decline import Decline, InvalidRewrite


@dataclass(eq=False)
class Rewrite:
    """A proposal. All of it lands, or none of it; what it leaves unused goes with it.

    replace: each old value, and the value or array that takes its place.
    shared: upstream nodes that make the rewrite right. Whatever the rule reached through its
        pattern, `rw.match` or `rw.producer` is shared already.
    downstream: later nodes that the model cannot avoid. Probes on which they fail are not used.
    remove: nodes and weights that nothing uses.
    note: something that the report should say when the rewrite lands.
    tentative: a guess. It lands if it is verified, and else leaves no trace in the report.
    error: makes the rewrite lossy. A bound on the root mean square by which any replaced value
        moves on the fitting samples. It counts only in `Phase.QUANTIZE`, under a budget. With
        `math.inf` it is left to the budget, as the proposals of a search are.
    in_place: it lets a decoder update its caches in place. That holds only for masks and caches
        that belong together, so the whole model is checked for it, step by step.
    committed: set by the engine, for a graph rule to read after its `yield`.
    """

    replace: Mapping[ir.Value, ir.Value | Array | ir.TensorProtocol] = field(default_factory=dict)
    shared: Sequence[ir.Node] = ()
    downstream: Sequence[ir.Node] = ()
    remove: Sequence[ir.Node | ir.Value] = ()
    note: str = ""
    tentative: bool = False
    error: float | None = None
    in_place: bool = False
    committed: bool = field(default=False, init=False)


Replacement: TypeAlias = (
    ir.Value
    | Array
    | Sequence[ir.Value | Array]
    | Mapping[ir.Value, ir.Value | Array]
    | Rewrite
    | Decline
    | InvalidRewrite
    | None
)


def as_rewrite(answer: object, root: ir.Node | None) -> Rewrite:
    """Complete a rule's short answer: bare values replace the outputs of the matched root."""
    if isinstance(answer, Rewrite):
        return answer
    if isinstance(answer, InvalidRewrite):
        raise answer
    if isinstance(answer, Mapping):
        return Rewrite(answer)
    if isinstance(answer, ir.Value | np.ndarray | np.generic):
        answer = [answer]
    if root is not None and isinstance(answer, list | tuple):
        return Rewrite(dict(zip(root.outputs, answer, strict=False)))
    raise TypeError(f"a rule must answer with values or a Rewrite, not {type(answer).__name__}")


def resolve(
    rewrite: Rewrite,
    graph: ir.Graph,
    builder: Builder,
    seen: Sequence[ir.Node],
    drafts: Sequence[ir.Node],
) -> Change:
    """Work out `rewrite`. Drafts that it does not need are detached."""
    replace = {}
    for old, answer in rewrite.replace.items():
        if not isinstance(old, ir.Value) or old.graph is not graph:
            raise InvalidRewrite("it replaces something that is not a value of the visited graph")
        new = builder.value(answer)
        if new is not old and is_used(old) and not _only_names_an_output(old, new):
            replace[old] = new
    added, _ = upstream(replace.values(), is_draft)
    needed = set(added)
    if not needed <= set(drafts):
        raise InvalidRewrite("it uses a node that is neither in the graph nor drafted for it")
    detach([node for node in drafts if node not in needed])
    removed = _left_unused(replace, added, rewrite.remove)
    return Change(
        graph,
        replace,
        added,
        removed,
        [*seen, *rewrite.shared],
        rewrite.downstream,
        rewrite.remove,
        rewrite.tentative,
        rewrite.error,
        rewrite.in_place,
    )


def _only_names_an_output(old: ir.Value, new: ir.Value) -> bool:
    """Whether `old` is an Identity that committing would have to put back."""
    node = old.producer()
    if node is None or node.op_type != "Identity" or node.inputs[0] is not new:
        return False
    return old.is_graph_output() and not old.uses() and not can_become_output(new, old.graph)


def _left_unused(
    replace: dict[ir.Value, ir.Value],
    added: Sequence[ir.Node],
    remove: Sequence[ir.Node | ir.Value],
) -> list[ir.Node]:
    """The nodes that nothing will use after the change, consumers first."""
    needed = {*replace.values(), *(value for node in added for value in reads(node))}
    gone: set[ir.Node] = set()

    def survives(value: ir.Value) -> bool:
        if value in needed:
            return True
        if value in replace:
            return False
        return value.is_graph_output() or any(use.node not in gone for use in value.uses())

    removed = []
    stack = [value.producer() for value in replace]
    stack += [item for item in remove if isinstance(item, ir.Node)]
    while stack:
        node = stack.pop()
        if node is not None and node not in gone and not any(map(survives, node.outputs)):
            removed.append(node)
            gone.update(nested([node]))
            stack += [value.producer() for value in reads(node)]
    for item in remove:
        if item not in gone if isinstance(item, ir.Node) else survives(item):
            raise InvalidRewrite(f"it removes {item.name!r}, which is still used")
        if isinstance(item, ir.Value) and item.is_graph_input():
            raise InvalidRewrite(f"it removes the input {item.name!r}")
    return removed
