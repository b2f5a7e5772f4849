"""Range nodes that load only while an If hides the rank of their operands."""

from collections.abc import Iterator

import numpy as np

from graphopt import Replacement, Rewrite, Rewriter, graph_rule


@graph_rule
def scalar_range_operands(rw: Rewriter) -> Iterator[Replacement]:
    """ONNX Runtime runs a Range on one-element vectors, but refuses it once it can see them."""
    for node in [node for node in rw.graph if node.op_type == "Range" and not node.domain]:
        if any(rw.rank(value) == 1 for value in node.inputs):
            scalar = np.zeros(0, np.int64)
            operands = [v if rw.rank(v) == 0 else rw.op.Reshape(v, scalar) for v in node.inputs]
            yield Rewrite({node.outputs[0]: rw.copy(node, *operands).outputs[0]})
