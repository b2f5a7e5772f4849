"""How axes cross each operator: an equation, or a function where its settings have a say."""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from onnx_ir import Node

from graphopt.graph.axes.bodies import through_body
from graphopt.graph.axes.crossing import Axis, Crossing, Way, fitted, from_equation
from graphopt.graph.axes.settings import (
    axis_of,
    einsum_terms,
    from_front,
    numbers,
    operand,
    padding,
    perm_of,
    reduced_axes,
    sliced_axes,
)
from graphopt.graph.dataflow import has_references
from graphopt.graph.decline import Decline
from graphopt.graph.operators import BROADCASTING, ORT_DOMAIN, REDUCTIONS, UNARY
from graphopt.graph.reader import Reader

Entry = Callable[[Reader, Node], Crossing]
_TABLE: dict[tuple[str, str], Entry] = {}
_ML = "ai.onnx.ml"


def crossing_of(rw: Reader, node: Node) -> Crossing | None:
    """None if the operator has no entry, or a rank or a setting is not known."""
    entry = _TABLE.get((node.domain, node.op_type))
    if entry is None or (rw.model.functions and has_references(node)):
        return None
    try:
        return entry(rw, node)
    except Decline:
        return None


def _entry(operators: str | Iterable[str], domain: str = "") -> Callable[[Entry], Entry]:
    def register(entry: Entry) -> Entry:
        names = operators.split() if isinstance(operators, str) else operators
        _TABLE.update({(domain, name): entry for name in names})
        return entry

    return register


def _equation(operators: str, equation: str, domain: str = "", **details: Any) -> None:
    """The equation and its `details` are those of `from_equation`."""
    _entry(operators, domain)(partial(from_equation, equation=equation, **details))


_CONVOLUTION = {"window": ".", "across": "c"}
_equation("Conv ConvInteger", "nc...,fc->nc...", **_CONVOLUTION)
_equation("ConvTranspose", "nc...,cf->nc...", **_CONVOLUTION)
_equation("QLinearConv", "nc...,,,fc->nc...", **_CONVOLUTION)
_equation("FusedConv", "nc...,fc,,nc...->nc...", ORT_DOMAIN, **_CONVOLUTION)
_equation("NhwcConv NhwcFusedConv", "n...c,fhwc->n...c", ORT_DOMAIN, **_CONVOLUTION)
_equation("DepthToSpace SpaceToDepth", "nc...->nc...", **_CONVOLUTION)
_equation("DeformConv", "nc...,fc,no...,,nm...->nc...", across="c.")
_equation("AveragePool LpPool MaxPool", "nc...->nc...", window=".")
_equation("NhwcMaxPool", "n...c->n...c", ORT_DOMAIN, window=".")
_equation("MaxUnpool", "nc...,nc...->nc...", across="nc.")
_equation("GlobalAveragePool GlobalLpPool GlobalMaxPool", "nc...->nc...", across=".")
_equation("GridSample", "nc,n...x->nc...")
_equation("MaxRoiPool RoiAlign", "nchw,rx,r->rchw", across="hw")
_equation("LRN", "nc...->nc...", window="c")
_equation("InstanceNormalization", "nc...,c,c->nc...", across=".")
_equation("GroupNormalization", "nc...,g,g->nc...", across="c.")
_equation("SkipGroupNorm", "n...c,c,c->n...c,n...c", ORT_DOMAIN, across="c.")
_equation("Trilu", "...ij->...ij", window="ij")
_equation("DynamicQuantizeLinear", "...->...", across=".")
_equation("MatMulNBits", "...k->...n", ORT_DOMAIN, across="n")
_equation("Det", "...ij->...")
_equation("CastLike Dropout", "...->...,...")
_equation("BiasGelu FastGelu QuickGelu Gelu", "...f,f->...f", ORT_DOMAIN)
_equation("Binarizer CastMap CategoryMapper LabelEncoder", "...->...", _ML)
_equation("Imputer Normalizer Scaler", "...f->...f", _ML, across="f")
_equation("ArrayFeatureExtractor", "...f->...g", _ML, across="g")
_equation("OneHotEncoder", "...->...g", _ML, across="g")
_equation("LinearRegressor SVMRegressor", "...f->...g", _ML, across="g")
_equation("TreeEnsemble TreeEnsembleRegressor", "...f->...g", _ML, across="g")
_equation(
    "LinearClassifier SVMClassifier TreeEnsembleClassifier", "...f->...,...g", _ML, across="g"
)
_equation("ZipMap", "...f->...", _ML)
_entry("Loop Scan")(partial(through_body, crossing_of=crossing_of))


def _along(
    rw: Reader,
    node: Node,
    places: Collection[int] = (),
    way: Way = Way.ACROSS,
    operands: int = 1,
    **fields: Any,
) -> Crossing:
    """The first `operands` and all results have the same axes, in whatever order they come."""
    ranks = {at: rw.rank(value) for at, value in enumerate(node.inputs[:operands]) if value}
    every = range(max(ranks.values()))
    axes = tuple(Axis(way if at in places else Way.PLACEWISE, 0) for at in every)
    inputs = {at: fitted(axes, rank) for at, rank in ranks.items()}
    return Crossing(inputs, [axes] * len(node.outputs), **fields)


def _pinned(crossing: Crossing) -> Crossing:
    """For an operator whose settings or kernels hold its axes to their order."""
    for axes in (*crossing.inputs.values(), *crossing.outputs):
        for axis in axes:
            axis.group = None
    return crossing


def _without(crossing: Crossing, places: Collection[int]) -> Crossing:
    kept = tuple(axis for at, axis in enumerate(crossing.inputs[0]) if at not in places)
    return replace(crossing, outputs=[kept])


def _resized(rw: Reader, node: Node) -> list[int]:
    """The axes whose length may change. The input may lack leading axes."""
    after = rw.shape(node.outputs[0])
    before = (None,) * (len(after) - rw.rank(operand(node))) + rw.shape(operand(node))
    return [at for at, length in enumerate(after) if length != before[at]]


_entry(UNARY)(_along)


@_entry((*BROADCASTING, "PRelu"))
def _broadcasting(rw: Reader, node: Node) -> Crossing:
    return _along(rw, node, operands=len(node.inputs), broadcast=range(len(node.inputs)))


@_entry("Expand")
def _expand(rw: Reader, node: Node) -> Crossing:
    axes = tuple(Axis(Way.PLACEWISE) for _ in rw.shape(node.outputs[0]))
    return Crossing({0: fitted(axes, rw.rank(operand(node)))}, [axes], [0], is_sized=True)


@_entry("QuantizeLinear DequantizeLinear")
def _quantization(rw: Reader, node: Node) -> Crossing:
    if math.prod(rw.shape(operand(node, 1))) == 1:
        return _pinned(_along(rw, node))
    if rw.attribute(node, "block_size"):
        return _pinned(_along(rw, node, [axis_of(rw, node)], Way.WINDOW, operands=3))
    plain = _pinned(_along(rw, node))
    scales = dict.fromkeys(range(1, len(node.inputs)), (plain.inputs[0][axis_of(rw, node)],))
    return replace(plain, inputs={**plain.inputs, **scales})


@_entry("BatchNormalization")
def _batch_norm(rw: Reader, node: Node) -> Crossing:
    is_training = rw.attribute(node, "training_mode") or len(node.outputs) > 1
    return from_equation(rw, node, "nc...,c,c,c,c->nc...", across="n." if is_training else "")


@_entry("GroupNorm", ORT_DOMAIN)
def _group_norm(rw: Reader, node: Node) -> Crossing:
    image = "n...c" if rw.attribute(node, "channels_last", 1) else "nc..."
    return from_equation(rw, node, f"{image},c,c->{image}", across="c.")


@_entry("LayerNormalization RMSNormalization")
def _layer_norm(rw: Reader, node: Node) -> Crossing:
    places = range(axis_of(rw, node), rw.rank(operand(node)))
    crossing = _along(rw, node, places, operands=3, broadcast=(1, 2), named={"axis": places})
    for axis in crossing.inputs[0][places.start :]:
        axis.group = None
    return crossing


@_entry("Softmax LogSoftmax Hardmax")
def _softmax(rw: Reader, node: Node) -> Crossing:
    """Before opset 13, they work on all the axes from `axis` on."""
    if rw.opset >= 13:
        return _across_an_axis(rw, node)
    places = range(axis_of(rw, node), rw.rank(operand(node)))
    crossing = _along(rw, node, places, named={"axis": places})
    for axis in crossing.inputs[0][places.start :]:
        axis.group = 1
    return crossing


@_entry("CumSum LpNormalization TopK")
def _across_an_axis(rw: Reader, node: Node) -> Crossing:
    if not isinstance(rw.attribute(node, "axis"), int):
        raise Decline("the axis is not a scalar")
    return _along(rw, node, places := [axis_of(rw, node)], named={"axis": places})


@_entry("MeanVarianceNormalization")
def _across_axes(rw: Reader, node: Node) -> Crossing:
    return _pinned(_along(rw, node, reduced_axes(rw, node)))


@_entry(REDUCTIONS)
def _reduction(rw: Reader, node: Node) -> Crossing:
    places, name = reduced_axes(rw, node), "axis" if node.op_type.startswith("Arg") else "axes"
    crossing = _along(rw, node, places, named={name: places} if places else {})
    return crossing if rw.attribute(node, "keepdims") else _without(crossing, places)


@_entry("Concat Split")
def _parts(rw: Reader, node: Node) -> Crossing:
    places, count = [axis_of(rw, node)], len(node.inputs) if node.op_type == "Concat" else 1
    return _along(rw, node, places, Way.WINDOW, count, named={"axis": places})


@_entry("Slice")
def _slice(rw: Reader, node: Node) -> Crossing:
    cut = places = sliced_axes(rw, node)
    with suppress(Decline):
        if min(numbers(rw, node, "steps", 4) or [1]) > 0:
            cut = tuple(at for at in _resized(rw, node) if at in places)
    return _along(rw, node, cut, Way.WINDOW, named={"axes": places})


@_entry("Pad")
def _pad(rw: Reader, node: Node) -> Crossing:
    padded: Collection[int] = range(rw.rank(operand(node)))
    with suppress(Decline):
        padded = [at for at, ends in enumerate(zip(*padding(rw, node), strict=True)) if any(ends)]
    if (axes := rw.attribute(node, "axes")) is None:
        return _along(rw, node, padded, Way.WINDOW, listed="pads")
    return _along(rw, node, padded, Way.WINDOW, named={"axes": from_front(rw, axes, operand(node))})


@_entry("Tile")
def _tile(rw: Reader, node: Node) -> Crossing:
    return _along(rw, node, _resized(rw, node), listed="repeats")


@_entry("Resize Upsample")
def _resize(rw: Reader, node: Node) -> Crossing:
    every = range(rw.rank(operand(node)))
    if rw.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return _pinned(_along(rw, node, every, Way.WINDOW))
    listed = from_front(rw, rw.attribute(node, "axes", every), operand(node))
    changed = _resized(rw, node)
    has_sizes = any(sizes and rw.shapes.shape(sizes) != (0,) for sizes in node.inputs[3:])
    with suppress(Decline):
        scales = rw.attribute(node, "scales") or ()
        changed += [at for at, scale in zip(listed, scales, strict=False) if scale != 1]
    setting = "sizes" if has_sizes else "scales"
    crossing = _along(rw, node, changed, Way.WINDOW, listed=setting, is_sized=has_sizes)
    return _pinned(crossing) if "axes" in node.attributes else crossing


@_entry("Gather")
def _gather(rw: Reader, node: Node) -> Crossing:
    at, data = axis_of(rw, node), _across_an_axis(rw, node)
    axes, indices = data.inputs[0], tuple(Axis(Way.PLACEWISE) for _ in rw.shape(operand(node, 1)))
    result = (*axes[:at], *indices, *axes[at + 1 :])
    crossing = replace(data, inputs={0: axes, 1: indices}, outputs=[result])
    return _pinned(crossing) if len(indices) > 1 else crossing


@_entry("GatherElements ScatterElements")
def _by_elements(rw: Reader, node: Node) -> Crossing:
    """The indices may be shorter than the data on any axis, and then reach only a part of it."""
    at = axis_of(rw, node)
    pairs = enumerate(zip(rw.shape(operand(node)), rw.shape(operand(node, 1)), strict=True))
    partly = [place for place, (data, indices) in pairs if data != indices]
    crossing = _pinned(_along(rw, node, [at, *partly], Way.WINDOW, operands=3))
    data = crossing.inputs[0]
    data[at].way = Way.ACROSS
    own = Axis(Way.PLACEWISE if len(node.inputs) == 2 else Way.ACROSS)
    indexed = (*data[:at], own, *data[at + 1 :])
    inputs = {0: data} | dict.fromkeys(range(1, len(node.inputs)), indexed)
    return Crossing(inputs, [indexed if len(node.inputs) == 2 else data])


@_entry("GatherND ScatterND")
def _by_coordinates(rw: Reader, node: Node) -> Crossing:
    *lookups, depth = rw.shape(operand(node, 1))
    if not isinstance(depth, int):
        raise Decline("the number of coordinates is not known")
    shared, is_gather = rw.attribute(node, "batch_dims", 0), node.op_type == "GatherND"
    data = _pinned(_along(rw, node, range(shared, shared + depth))).inputs[0]
    own = (Axis(Way.PLACEWISE if is_gather else Way.ACROSS) for _ in lookups[shared:])
    leading = (*data[:shared], *own)
    inputs, slices = {0: data, 1: (*leading, Axis())}, (*leading, *data[shared + depth :])
    return Crossing(inputs, [slices]) if is_gather else Crossing(inputs | {2: slices}, [data])


@_entry("OneHot")
def _one_hot(rw: Reader, node: Node) -> Crossing:
    axes = _pinned(_along(rw, node)).inputs[0]
    at = rw.attribute(node, "axis") % (len(axes) + 1)
    return Crossing({0: axes}, [(*axes[:at], Axis(), *axes[at:])])


@_entry("Transpose")
def _transpose(rw: Reader, node: Node) -> Crossing:
    crossing = _pinned(_along(rw, node, named={"perm": (perm := perm_of(rw, node))}))
    return replace(crossing, outputs=[tuple(crossing.inputs[0][at] for at in perm)])


@_entry("Reshape Flatten")
def _view(rw: Reader, node: Node) -> Crossing:
    """An axis goes through if it keeps its length, and the number of elements ahead of it."""
    before, after = rw.shape(operand(node)), rw.shape(node.outputs[0])
    given, result = [Axis() for _ in before], []
    waiting = {at: (math.prod(before[:at]), length) for at, length in enumerate(before)}
    for at, length in enumerate(after):
        wanted = math.prod(after[:at]), length
        if (same := next((each for each in waiting if waiting[each] == wanted), None)) is not None:
            given[same].way = Way.PLACEWISE
            del waiting[same]
        result.append(Axis() if same is None else given[same])
    return Crossing({0: tuple(given)}, [tuple(result)], is_sized=True)


@_entry("Squeeze")
def _squeeze(rw: Reader, node: Node) -> Crossing:
    if not (places := from_front(rw, rw.attribute(node, "axes", ()), operand(node))):
        return _view(rw, node)
    return _without(_along(rw, node, places, named={"axes": places}), places)


@_entry("Unsqueeze")
def _unsqueeze(rw: Reader, node: Node) -> Crossing:
    crossing = _along(rw, node)
    result = list(crossing.inputs[0])
    for at in sorted(from_front(rw, rw.attribute(node, "axes"), node.outputs[0])):
        result.insert(at, Axis())
    return replace(crossing, outputs=[tuple(result)])


@_entry("MatMul MatMulInteger")
def _matmul(rw: Reader, node: Node) -> Crossing:
    left, right = rw.rank(operand(node)), rw.rank(operand(node, 1))
    if right <= 2:
        equation = "...k,kn->...n" if right == 2 else "...k,k->..."
    else:
        equation = "...mk,...kn->...mn" if left > 1 else "k,...kn->...n"
    is_free = node.op_type == "MatMul" and left > 1
    return from_equation(rw, node, equation, broadcast=(0, 1), is_free=is_free)


@_entry("Gemm")
def _gemm(rw: Reader, node: Node) -> Crossing:
    left = "km" if rw.attribute(node, "transA") else "mk"
    right = "nk" if rw.attribute(node, "transB") else "kn"
    return from_equation(rw, node, f"{left},{right},mn->mn", broadcast=[2])


@_entry("Einsum")
def _einsum(rw: Reader, node: Node) -> Crossing:
    terms, result = einsum_terms(rw.attribute(node, "equation"))
    crossing = from_equation(rw, node, f"{','.join(terms)}->{result}", broadcast=range(len(terms)))
    return replace(crossing, channels=None)


@_entry("Attention")
def _attention(rw: Reader, node: Node) -> Crossing:
    query, keys, values, result = (
        ("nhqd", "ngkd", "ngke", "nhqe")
        if rw.rank(operand(node)) == 4
        else ("nqa", "nkb", "nkv", "nqo")
    )
    equation = f"{query},{keys},{values},nhqt,ngpd,ngpe,n->{result},ngtd,ngte,nhqt"
    window = "hq" if rw.attribute(node, "is_causal") else "h"
    return from_equation(rw, node, equation, window=window, across="gtdeo", broadcast=[3])


@_entry("RotaryEmbedding")
def _rotary(rw: Reader, node: Node) -> Crossing:
    x = "nhtf" if rw.rank(operand(node)) == 4 else "ntf"
    angles = ",,nt" if any(node.inputs[3:]) else "nta,nta"
    return from_equation(rw, node, f"{x},{angles}->{x}", across="f")


@_entry("GRU LSTM RNN")
def _recurrent(rw: Reader, node: Node) -> Crossing:
    x, state, y = ("nti", "ndh", "ntdh") if rw.attribute(node, "layout") else ("tni", "dnh", "tdnh")
    equation = f"{x},dgi,dgh,,n,{state},{state}->{y},{state},{state}"
    return from_equation(rw, node, equation, across="th")


@_entry("FeatureVectorizer", _ML)
def _features(rw: Reader, node: Node) -> Crossing:
    return from_equation(rw, node, ",".join("n" * len(node.inputs)) + "->ng", across="g")
