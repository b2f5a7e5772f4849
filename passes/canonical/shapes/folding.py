"""Values that are computed from sizes, yet are the same in every run."""

from collections.abc import Iterator

import numpy as np

from graphopt import Array, Node, Rewrite, Rewriter, Value, graph_rule
from graphopt.toolkit import operands, static


@graph_rule
def fold_known_sizes(rw: Rewriter) -> Iterator[Rewrite]:
    """Fold the last value of each chain; the rest of the chain goes with it."""
    foldable: dict[Value, Array] = {}
    from_constants: set[Value] = set()
    for node in rw.graph:
        is_constant = all(v in from_constants or rw.tensor(v) is not None for v in operands(node))
        if is_constant and node.op_type not in ("Shape", "Size"):
            from_constants.update(node.outputs)
        elif not rw.is_kept(node):
            arrays = {value: _known_array(rw, value) for value in node.outputs}
            foldable |= {value: array for value, array in arrays.items() if array is not None}

    def goes_too(node: Node) -> bool:
        return all(value in foldable for value in node.outputs)

    last = {
        value: array
        for value, array in reversed(foldable.items())
        if value.is_graph_output() or not all(map(goes_too, value.consumers()))
    }
    if len(last) > 1:
        # Exporters leave these by the hundred, so try one check for all of them.
        yield Rewrite(last, tentative=True)
    for value, array in last.items():
        if value.graph is rw.graph:
            yield Rewrite({value: array})


def _known_array(rw: Rewriter, value: Value) -> Array | None:
    if (contents := static(rw.shapes.contents(value))) is None:
        return None
    return np.array(contents, rw.dtype(value).numpy()).reshape(static(rw.shape(value)) or ())
