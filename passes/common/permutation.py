"""How each operator passes a permutation of its axes.

A `Passage` says how to draft a node so that, given `Transpose(x, perm)` for each of its data
inputs x, it computes `Transpose(y, outgoing)` for each of its outputs y.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from graphopt import Array, Decline, Node, Rewriter, Value
from graphopt.toolkit import BROADCASTING, REDUCTIONS, UNARY, IndexMap

from .axes import axis_of, from_front, operand, padding, reduced_axes, sliced_axes

Perm: TypeAlias = tuple[int, ...]
Item = TypeVar("Item")


def permute(items: Sequence[Item], perm: Perm) -> tuple[Item, ...]:
    """Reorder one item per axis. `permute(first, second)` is two Transposes in one."""
    return tuple(items[axis] for axis in perm)


def inverse(perm: Perm) -> Perm:
    return tuple(perm.index(axis) for axis in range(len(perm)))


def is_identity(perm: Perm) -> bool:
    return perm == tuple(range(len(perm)))


def is_quick(perm: Perm) -> bool:
    """Whether ONNX Runtime has a fast path for it: the last axis stays, or only one axis moves."""
    others = ([axis for axis in perm if axis != moved] for moved in perm)
    return perm[-1:] == (len(perm) - 1,) or any(rest == sorted(rest) for rest in others)


def perm_of(rw: Rewriter, transpose: Node) -> Perm:
    perm = rw.attribute(transpose, "perm") or reversed(range(rw.rank(operand(transpose))))
    return tuple(perm)


def undone(rw: Rewriter, node: Node, view: IndexMap) -> IndexMap:
    """The map of the input of a view or a Transpose, given that of its output."""
    if node.op_type == "Transpose":
        return view.transposed(inverse(perm_of(rw, node)))
    return view.reshaped(rw.shape(operand(node)))


def permuted_constant(array: Array, perm: Perm) -> Array:
    """An operand that broadcasts, transposed as if it had all the axes."""
    return array.reshape((1,) * (len(perm) - array.ndim) + array.shape).transpose(perm)


@dataclass(frozen=True)
class Passage:
    """data: the positions of the inputs to permute. One that broadcasts may have fewer axes.
    changes: the attributes, or inputs by name, that differ afterwards.
    slower: whether ONNX Runtime's CPU kernel does better on the axes as they are.
    """

    node: Node
    outgoing: Perm
    data: tuple[int, ...] = (0,)
    changes: Mapping[str, Any] = field(default_factory=dict)
    slower: bool = False

    def draft(self, rw: Rewriter, permuted: Sequence[Value | Array]) -> Node:
        """Draft the node on `permuted`, which has an entry for each position in `data`."""
        given = dict(zip(self.data, permuted, strict=True))
        inputs = [given.get(position, value) for position, value in enumerate(self.node.inputs)]
        return rw.copy(self.node, *inputs, **self.changes)


def passage(rw: Rewriter, node: Node, perm: Perm) -> Passage | None:
    """How `node` works on inputs that are transposed by `perm`, or None if it cannot."""
    describe = _TABLE.get(node.op_type)
    if describe is None or node.domain or any(a.is_ref() for a in node.attributes.values()):
        return None
    try:
        leading = node.outputs[0] if describe is _broadcasting else operand(node)
        return describe(rw, node, perm) if rw.rank(leading) == len(perm) else None
    except Decline:
        return None


def _moved(axes: Sequence[int], perm: Perm) -> list[int]:
    return [perm.index(axis) for axis in axes]


def _without(axes: Sequence[int], perm: Perm) -> Perm:
    kept = [axis for axis in perm if axis not in axes]
    return tuple(sorted(kept).index(axis) for axis in kept)


def _leaves_the_end(axes: Sequence[int], perm: Perm) -> bool:
    return len(perm) - 1 in axes and perm[-1] not in axes


def _unary(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    return Passage(node, perm)


def _broadcasting(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    shapes = [rw.shape(operand(node, position)) for position in range(len(node.inputs))]
    data = [at for at, shape in enumerate(shapes) if any(size != 1 for size in shape)]
    return Passage(node, perm, tuple(data))


def _concat(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    data = tuple(range(len(node.inputs)))
    return Passage(node, perm, data, {"axis": perm.index(axis_of(rw, node))})


def _split(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    return Passage(node, perm, changes={"axis": perm.index(axis_of(rw, node))})


def _softmax(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    axis = axis_of(rw, node)
    if rw.opset >= 13:
        slower = _leaves_the_end([axis], perm)
        return Passage(node, perm, changes={"axis": perm.index(axis)}, slower=slower)
    if any(source < axis for source in perm[axis:]):
        raise Decline("before opset 13 it works on all the axes from `axis` on")
    return Passage(node, perm)


def _along_last_axis(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    if node.op_type == "MatMul":
        fits = len(perm) > 1 and rw.rank(operand(node, 1)) == 2
    else:
        per_feature = all(rw.rank(value) <= 1 for value in node.inputs[1:] if value)
        fits = per_feature and axis_of(rw, node) == len(perm) - 1
    if not fits or perm[-1] != len(perm) - 1:
        raise Decline("it works along the last axis")
    return Passage(node, perm)


def _gather(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    axis, index_rank = axis_of(rw, node), rw.rank(operand(node, 1))
    if index_rank > 1:
        raise Decline("the indices add axes")
    outgoing = perm if index_rank else _without([axis], perm)
    slower = perm.index(axis) > axis
    return Passage(node, outgoing, changes={"axis": perm.index(axis)}, slower=slower)


def _slice(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    return Passage(node, perm, changes={"axes": _moved(sliced_axes(rw, node), perm)})


def _pad(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    if (axes := rw.attribute(node, "axes")) is not None:
        moved = _moved(from_front(rw, axes, operand(node)), perm)
        return Passage(node, perm, changes={"axes": moved})
    before, after = padding(rw, node)
    return Passage(node, perm, changes={"pads": permute(before, perm) + permute(after, perm)})


def _tile(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    return Passage(node, perm, changes={"repeats": permute(rw.attribute(node, "repeats"), perm)})


def _reduction(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    axes = reduced_axes(rw, node)
    moved = sorted(_moved(axes, perm))
    outgoing = perm if rw.attribute(node, "keepdims") else _without(axes, perm)
    if node.op_type in ("ArgMax", "ArgMin"):
        return Passage(node, outgoing, changes={"axis": moved[0]})
    # A spelled-out normalization is fused on loading only if it is over the last axes.
    slower = node.op_type == "ReduceMean" and _leaves_the_end(axes, perm)
    return Passage(node, outgoing, changes={"axes": moved} if axes else {}, slower=slower)


def _squeeze(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    if not (axes := from_front(rw, rw.attribute(node, "axes", ()), operand(node))):
        raise Decline("its axes depend on the sizes")
    return Passage(node, _without(axes, perm), changes={"axes": sorted(_moved(axes, perm))})


def _unsqueeze(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    added = from_front(rw, rw.attribute(node, "axes"), node.outputs[0])
    all_axes = range(len(perm) + len(added))
    others = iter(permute([axis for axis in all_axes if axis not in added], perm))
    return Passage(node, tuple(axis if axis in added else next(others) for axis in all_axes))


def _resize(rw: Rewriter, node: Node, perm: Perm) -> Passage:
    if rw.attribute(node, "axes") or rw.attribute(node, "antialias"):
        raise Decline("it lists its axes, or filters")
    if rw.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Decline("it crops")
    if scales := rw.attribute(node, "scales"):
        changes = {"scales": permute(scales, perm)}
        resized = [axis for axis, scale in enumerate(scales) if scale != 1]
    else:
        sizes = rw.attribute(node, "sizes")
        changes = {"sizes": permute(sizes, perm)}
        resized = [axis for axis, size in enumerate(rw.shape(operand(node))) if size != sizes[axis]]
    moved = set(_moved(resized, perm))
    is_planar = len(perm) == 4 and moved <= {2, 3}
    is_interleaved = len(perm) == 4 and moved <= {1, 2}
    mode = rw.attribute(node, "mode")
    if not (mode == "nearest" or is_planar or (mode == "linear" and is_interleaved)):
        raise Decline("ONNX Runtime has no kernel for those axes")
    return Passage(node, perm, changes=changes, slower=not is_planar)


_TABLE: Mapping[str, Callable[[Rewriter, Node, Perm], Passage]] = {
    **dict.fromkeys(UNARY, _unary),
    **dict.fromkeys((*BROADCASTING, "PRelu"), _broadcasting),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "MatMul", "RMSNormalization"), _along_last_axis),
    "Concat": _concat,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Unsqueeze": _unsqueeze,
}


def transposed(rw: Rewriter, value: Value, perm: Perm) -> Value:
    return value if is_identity(perm) else rw.op.Transpose(value, perm=perm)
