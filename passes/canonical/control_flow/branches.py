"""If nodes that always take the same branch."""

from graphopt import Node, Replacement, Rewrite, Rewriter, Value, op, rule

_BRANCHES = ("else_branch", "then_branch")


@rule(op.If("condition", name="node"))
def inline_known_branch(rw: Rewriter, node: Node, condition: Value) -> Replacement:
    contents = rw.shapes.contents(condition)
    if not contents or not isinstance(contents[0], int):
        return None
    return rw.inline(rw.attribute(node, _BRANCHES[contents[0]]))


@rule(op.If(name="node"))
def inline_only_working_branch(rw: Rewriter, node: Node) -> Replacement:
    """Inputs that take the other branch make the original fail, so they need not be served."""
    branches = [rw.attribute(node, name) for name in _BRANCHES]
    failures = [rw.shapes.failure_after(node, branch) for branch in branches]
    if failures.count(None) != 1:
        return None
    working = failures.index(None)
    replace = dict(zip(node.outputs, rw.inline(branches[working]), strict=True))
    return Rewrite(replace, downstream=failures[1 - working] or ())
