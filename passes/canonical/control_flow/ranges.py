"""Range nodes that load only while an If hides the rank of their operands."""

from collections.abc import Iterator

import numpy as np

from graphopt import Replacement, Rewrite, Rewriter, graph_rule


@graph_rule
def scalar_range_operands(rw: Rewriter) -> Iterator[Replacement]:
    """ONNX Runtime runs a Range on one-element vectors, but refuses it once it can see them."""
    for node in [node for node in rw.graph if node.op_type == "Range" and not node.domain]:
        if vectors := [v for v in filter(None, node.inputs) if rw.shapes.shape(v)]:
            scalar = np.zeros(0, np.int64)
            operands = [rw.op.Reshape(v, scalar) if v in vectors else v for v in node.inputs]
            yield Rewrite({node.outputs[0]: rw.copy(node, *operands).outputs[0]})
