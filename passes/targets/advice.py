"""What `graphopt inspect` suggests beyond the default passes."""

from collections.abc import Iterator

from graphopt import Builder, DataType
from graphopt.toolkit import PRODUCTS, counted, format_size

_WORTH_QUANTIZING_BYTES = 16_000


def float_weights(rw: Builder) -> Iterator[tuple[str, str]]:
    layers = (node for node in rw.model.graph.all_nodes() if node.op_type in (*PRODUCTS, "Gather"))
    tensors = map(rw.tensor, {value for node in layers for value in node.inputs if value})
    floats = (tensor for tensor in tensors if tensor is not None and tensor.dtype is DataType.FLOAT)
    size = sum(tensor.nbytes for tensor in floats if len(tensor.shape) > 1)
    if size >= _WORTH_QUANTIZING_BYTES:
        finding = f"{format_size(size)} of float32 weights would take {format_size(size // 4)}"
        yield "--int8 auto", f"{finding} as int8, at a measured cost in accuracy"


def convolutions(rw: Builder) -> Iterator[tuple[str, str]]:
    nodes = rw.model.graph.all_nodes()
    weights = (node.inputs[1] for node in nodes if node.op_type == "Conv" and not node.domain)
    if count := sum(weight is not None and len(weight.shape or ()) == 4 for weight in weights):
        finding = f"for CUDA, {counted(count, 'convolution')} can run with the channels last"
        yield "--target ort-cuda --layout nhwc", finding
