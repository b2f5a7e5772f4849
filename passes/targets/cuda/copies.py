"""A copy between host and device makes the device wait, and rules out a CUDA graph."""

from collections.abc import Iterator

from graphopt import (
    Array,
    DataType,
    Node,
    Pass,
    Phase,
    Replacement,
    Rewriter,
    Value,
    const,
    graph_rule,
    op,
    rule,
)
from graphopt.toolkit import BROADCASTING, operand

from ...common.cuda_kernels import missing_kernel
from ...common.cuda_placement import place


@graph_rule
def count_on_the_device(rw: Rewriter) -> Iterator[Replacement]:
    """Range reads its bounds on the host and writes on the device, so it carries a number over."""
    if rw.graph is not rw.model.graph or rw.opset < 11:
        return
    placement = place(rw)
    for value, readers in placement.copied.items():
        if value not in placement.on_host or rw.shapes.shape(value) not in ((), (1,)):
            continue
        is_float = rw.dtype(value).is_floating_point()
        cast = rw.producer(value, "Cast") if is_float else None
        number = operand(cast) if cast else value
        if rw.dtype(number) != DataType.INT64 or not all(_takes_a_vector(rw, n) for n in readers):
            continue
        start = rw.op.Reshape(number, []) if rw.rank(number) else number
        carried = rw.op.Range(start, rw.op.Add(start, 1), 1)
        carried = rw.copy(cast, carried).outputs[0] if cast else carried
        yield {
            node.outputs[0]: rw.copy(
                node, *(carried if each is value else each for each in node.inputs)
            ).outputs[0]
            for node in dict.fromkeys(readers)
        }


def _takes_a_vector(rw: Rewriter, node: Node) -> bool:
    """Whether one element in a vector is as good as a scalar, and the result is no size."""
    if node.graph is None or node.domain or node.op_type not in BROADCASTING:
        return False
    return bool(rw.shapes.shape(node.outputs[0])) and rw.shapes.contents(node.outputs[0]) is None


@rule(op.Clip("x", const("low"), const("high"), name="clip"))
def clip_on_the_device(rw: Rewriter, x: Value, low: Array, high: Array, clip: Node) -> Replacement:
    """CUDA's Max and Min take types that its Clip does not."""
    if not missing_kernel(rw, clip) or rw.shapes.contents(x) is not None:
        return None
    bounded = rw.node("Min", rw.op.Max(x, low), high)
    return None if missing_kernel(rw, bounded) else bounded.outputs


AVOID_COPIES = Pass(
    "avoid-copies",
    [count_on_the_device, clip_on_the_device],
    description="Keep work on the device, where it would be copied from the host or to it",
    phase=Phase.LAYOUT,
)
