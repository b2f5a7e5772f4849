"""What ONNX Runtime's DirectML provider runs: docs/OperatorKernels.md of ONNX Runtime 1.25."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from graphopt import Builder, Node
from graphopt.toolkit import operand

from ..common.naming import listed
from .limits import SINGLE_OR_HALF, Limit, input_rank

NEWEST_OPSET = 21
LAST_OPSETS = {"GridSample": 19, "ScatterElements": 17, "ScatterND": 17}
_WITHOUT_KERNEL = """Attention Gelu GroupNormalization HardSwish Loop Mish NonMaxSuppression
    RMSNormalization RotaryEmbedding""".split()
MISSING = dict.fromkeys(_WITHOUT_KERNEL, "DirectML has no kernel for it")
# ONNX Runtime expands these into operators that DirectML has.
_EXPANDED = ("HardSwish", "Mish")


def _whole_bias(rw: Builder, attention: Node) -> str | None:
    if (bias := [*attention.inputs, None, None, None][5]) is None:
        return None
    whole = rw.shape(operand(attention))[0], rw.attribute(attention, "num_heads")
    return None if rw.shape(bias)[:2] == whole else "DirectML does not broadcast an attention bias"


def _whole_blocks(rw: Builder, product: Node) -> str | None:
    is_ragged = rw.attribute(product, "K") % rw.attribute(product, "block_size")
    return "DirectML's MatMulNBits needs rows of whole blocks" if is_ragged else None


OPERATORS: dict[str, Sequence[Limit]] = {
    "com.microsoft::Attention": [SINGLE_OR_HALF, _whole_bias],
    "com.microsoft::BiasGelu": [SINGLE_OR_HALF],
    "com.microsoft::FastGelu": [SINGLE_OR_HALF],
    "com.microsoft::MatMulNBits": [SINGLE_OR_HALF, _whole_blocks],
    "com.microsoft::MultiHeadAttention": [SINGLE_OR_HALF, _whole_bias],
    "com.microsoft::SkipLayerNormalization": [SINGLE_OR_HALF, input_rank(3)],
}


def describe(rw: Builder) -> Iterator[str]:
    stranded = defaultdict(list)
    for node in rw.model.graph.all_nodes():
        is_missing = node.op_type in MISSING and node.op_type not in _EXPANDED
        if not node.domain and (is_missing or rw.opset > LAST_OPSETS.get(node.op_type, rw.opset)):
            stranded[node.op_type].append(node)
    for operator, nodes in stranded.items():
        yield f"left on the CPU, because DirectML has no such {operator}: {listed(nodes)}"
    yield "graphopt has never run DirectML; check there with `verify --runtime onnxruntime=PYTHON`"
