"""Where the CUDA provider will put each node, worked out without a GPU.

It follows GetCpuPreferredNodes in onnxruntime/core/framework/fallback_cpu_capability.cc.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from graphopt import Builder, DataType, Node, Value
from graphopt.toolkit import REDUCTIONS

from .cuda_kernels import missing_kernel
from .naming import listed

_SMALL_CONSTANT = 100
_MEASURING = ("Shape", "Size")
_CONTROL_FLOW = ("If", "Loop", "Scan")
# The inputs that a kernel reads from the host's memory.
_HOST_INPUTS = {
    **dict.fromkeys((*REDUCTIONS, "Reshape", "Expand", "Squeeze", "Unsqueeze", "Split"), (1,)),
    **dict.fromkeys(("Tile", "TopK", "CumSum", "Trilu", "OneHot", "Upsample"), (1,)),
    **dict.fromkeys(("Pad", "Resize"), (1, 2, 3)),
    **dict.fromkeys(("ConstantOfShape", "If"), (0,)),
    "Dropout": (1, 2),
    "Loop": (0, 1),
    "NonMaxSuppression": (2, 3, 4),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (4,)),
}
# ONNX Runtime decomposes these, since its CPU provider has no kernel for them either.
EXPANDED = ("Mish", "GroupNormalization", "CastLike", "Swish")


@dataclass
class Placement:
    """`stranded` are the nodes without a kernel, and `copied` the values that change sides."""

    stranded: dict[Node, str] = field(default_factory=dict)
    on_host: set[Value] = field(default_factory=set)
    copied: dict[Value, list[Node]] = field(default_factory=lambda: defaultdict(list))


def place(rw: Builder) -> Placement:
    placement = Placement()
    sides: dict[Value, set[bool]] = defaultdict(set)
    for node in rw.model.graph:
        if node.op_type == "Constant" or node.op_identifier() in rw.model.functions:
            continue
        data = [(at, v) for at, v in enumerate(node.inputs) if v and not _is_anywhere(rw, v)]
        wanted = _HOST_INPUTS.get(node.op_type, ())
        if (reason := missing_kernel(rw, node)) and node.op_type not in EXPANDED:
            placement.stranded[node] = reason
        follows = bool(data) and all(v in placement.on_host and at not in wanted for at, v in data)
        is_half = any(v and rw.shapes.dtype(v) == DataType.FLOAT16 for v in node.inputs)
        on_host = node in placement.stranded or (follows and not is_half)
        for at, value in data:
            is_read_on_host = on_host or at in wanted
            if value.producer() and is_read_on_host != (value in placement.on_host):
                placement.copied[value].append(node)
        for at, fed in enumerate(node.inputs):
            if fed and fed.is_graph_input():
                sides[fed].add(on_host or at in wanted)
                if len(sides[fed]) > 1:
                    placement.copied[fed].append(node)
        if on_host or node.op_type in _MEASURING:
            placement.on_host.update(node.outputs)
    return placement


def _is_anywhere(rw: Builder, value: Value) -> bool:
    tensor = rw.tensor(value)
    return value.is_graph_input() or (tensor is not None and tensor.size <= _SMALL_CONSTANT)


def describe_placement(rw: Builder) -> Iterator[str]:
    placement, by_reason = place(rw), defaultdict(list)
    bodies = (node for graph in rw.model.graph.subgraphs() for node in graph)
    inner = {node: missing_kernel(rw, node) for node in bodies if node.op_type != "Constant"}
    for node, reason in (placement.stranded | inner).items():
        is_size = all(rw.shapes.contents(value) is not None for value in node.outputs)
        if reason and not is_size and node.op_type not in EXPANDED:
            by_reason[reason].append(node)
    for reason, nodes in by_reason.items():
        yield f"left on the CPU, because {reason}: {listed(nodes)}"
    if control := [node for node in rw.model.graph if node.op_type in _CONTROL_FLOW]:
        yield f"it cannot be captured as a CUDA graph, because of control flow: {listed(control)}"
    elif placement.copied:
        yield (
            "it cannot be captured as a CUDA graph, because values are copied between host and "
            f"device: {listed(list(placement.copied))}"
        )
    else:
        yield "it can be captured as a CUDA graph, for inputs of unchanging shapes"
