"""Refuses models that are broken or past the limits, before any pass can trip over them."""

import graphlib
import math
from collections import ChainMap
from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.files import limits, walk

_FunctionId = tuple[str, str, str]
_OLDEST_IR_VERSION = 3


def invalid(problem: str) -> InputError:
    return InputError(f"the model is invalid: {problem}; download or export it again")


def check_versions(model: onnx.ModelProto) -> None:
    if not model.HasField("graph") or not model.ir_version:
        raise InputError("this is not an ONNX model (it has no graph); give an .onnx file")
    if model.ir_version < _OLDEST_IR_VERSION:
        raise InputError(f"IR version {model.ir_version} is too old; export the model again")
    if not model.opset_import:
        raise invalid("it imports no opset, so the file may be truncated")
    newer = f"newer than onnx {onnx.__version__} knows"
    known = onnx.defs.C.schema_version_map()
    for owner in (model, *model.functions):
        for opset in owner.opset_import:
            if opset.domain in known and opset.version > known[opset.domain][1]:
                raise InputError(
                    f"opset {opset.version} of {opset.domain or 'ai.onnx'} is {newer}; upgrade "
                    f"graphopt and onnx, or export at opset {known[opset.domain][1]} or lower"
                )
    if model.ir_version > onnx.IR_VERSION:
        raise InputError(f"IR version {model.ir_version} is {newer}; upgrade graphopt and onnx")
    if model.training_info:
        raise InputError(
            "the model has training_info, which would be lost; export it for inference"
        )


def check_size(model: onnx.ModelProto) -> None:
    """Bound the nodes, counting a function's at each call, since ONNX Runtime inlines them."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    if len(functions) < len(model.functions):
        raise invalid("two local functions have the same name")
    calls = {key: _operators(function) for key, function in functions.items()}
    callees = {key: [op for op in ops if op in functions] for key, ops in calls.items()}
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        raise invalid(f"the local function '{error.args[1][0][1]}' calls itself") from error
    sizes: dict[_FunctionId, int] = {}
    depths: dict[_FunctionId, int] = {}
    for key in order:
        sizes[key] = sum(sizes.get(op, 1) for op in calls[key])
        depths[key] = 1 + max((depths[callee] for callee in callees[key]), default=0)
        limits.enforce("nested function calls", depths[key], limits.MAX_CALL_DEPTH, "inline some")
    total = sum(sizes.get(op, 1) for op in _operators(model.graph))
    written = sum(map(len, calls.values()))
    limits.enforce("nodes", max(total, written), limits.MAX_NODES, "split the model")


def _operators(body: walk.Body, depth: int = 0) -> list[_FunctionId]:
    limits.enforce("nested subgraphs", depth, limits.MAX_NESTING, "flatten the model")
    limits.enforce("nodes", len(body.node), limits.MAX_NODES, "split the model")
    found = []
    for node in body.node:
        found.append((node.domain, node.op_type, node.overload))
        for graph in walk.subgraphs(node):
            found += _operators(graph, depth + 1)
    return found


def check_values(body: walk.Body, outer: ChainMap[str, bool] | None = None) -> bool:
    """Check that each value has exactly one source. Returns whether the nodes are in order."""
    if isinstance(body, onnx.GraphProto):
        inputs, outputs = [i.name for i in body.input], [o.name for o in body.output]
        weights = [tensor.name for tensor in body.initializer]
        _check_ranks([*body.input, *body.output])
    else:
        inputs, outputs, weights = list(body.input), list(body.output), []
    results = [name for node in body.node for name in node.output if name]
    _check_distinct([*inputs, *results])
    _check_distinct([*weights, *results])
    ready = dict.fromkeys([*inputs, *weights], True) | dict.fromkeys(results, False)
    for name in outputs:
        if name not in ready:
            raise invalid(f"nothing in its graph computes the output '{name}'")

    scope = ChainMap(ready) if outer is None else outer.new_child(ready)
    in_order = True
    for node in body.node:
        for name in node.input:
            if name and not ready.get(name):
                if name not in scope:
                    raise invalid(f"nothing computes '{name}', which a {node.op_type} node reads")
                in_order &= scope[name]
        for graph in walk.subgraphs(node):
            in_order &= check_values(graph, scope)
        for name in filter(None, node.output):
            ready[name] = True
    return in_order


def _check_ranks(interface: Iterable[onnx.ValueInfoProto]) -> None:
    for info in interface:
        rank = len(info.type.tensor_type.shape.dim)
        limits.enforce(f"dimensions in '{info.name}'", rank, limits.MAX_RANK, "reshape it")


def _check_distinct(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if not name:
            raise invalid("an input or a weight has no name")
        if name in seen:
            raise invalid(f"the value '{name}' is defined twice")
        seen.add(name)


def check_tensor(tensor: onnx.TensorProto) -> None:
    """Check that a tensor holds as much data as its shape says."""
    limits.enforce(
        f"dimensions in '{tensor.name}'", len(tensor.dims), limits.MAX_RANK, "reshape it"
    )
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise invalid(f"tensor '{tensor.name}' has the unknown type {tensor.data_type}")
    if any(size < 0 for size in tensor.dims):
        raise invalid(f"tensor '{tensor.name}' has a negative size")
    if tensor.data_location != onnx.TensorProto.EXTERNAL and not _is_filled(tensor):
        raise invalid(f"the data of tensor '{tensor.name}' does not fit its shape {tensor.dims}")


def check_sparse(tensors: Sequence[onnx.SparseTensorProto]) -> None:
    dense_bytes = 0
    for sparse in tensors:
        name = sparse.values.name
        for part in (sparse.values, sparse.indices):
            check_tensor(part)
            if part.data_location == onnx.TensorProto.EXTERNAL or part.string_data:
                raise InputError(
                    f"the sparse tensor '{name}' holds strings or external data, which graphopt "
                    "cannot keep; make it dense"
                )
        try:
            onnx.checker.check_sparse_tensor(sparse)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise invalid(f"the indices of the sparse tensor '{name}' do not fit it") from error
        dense_bytes += math.prod(sparse.dims) * ir.DataType(sparse.values.data_type).bitwidth // 8
    remedy = "save them as dense external data"
    limits.enforce("bytes in sparse tensors", dense_bytes, limits.MAX_DENSE_BYTES, remedy)


def _is_filled(tensor: onnx.TensorProto) -> bool:
    dtype, size = ir.DataType(tensor.data_type), math.prod(tensor.dims)
    if dtype == ir.DataType.STRING:
        return len(tensor.string_data) == size
    nbytes = -(-size * dtype.bitwidth // 8)
    if tensor.HasField("raw_data"):
        return len(tensor.raw_data) == nbytes
    held = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
    if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        return held == 2 * size
    return held == (nbytes if dtype.bitwidth in (2, 4) else size)
