"""What a node reads and holds, and what a value is computed from."""

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from graphopt.files.walk import bodies
from graphopt.graph.constants import constant_tensor

_RANDOM_OPERATORS = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)


def nested(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """`nodes`, each followed by the nodes of its bodies at any depth."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from nested(body)


def reads(node: ir.Node) -> list[ir.Value]:
    """The inputs of `node`, and the outer values that its bodies read."""
    values = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        inner = [value for child in body for value in reads(child)]
        values.extend(value for value in inner if value.graph is not body)
    return values


def upstream(
    values: Iterable[ir.Value], enter: Callable[[ir.Value], bool]
) -> tuple[list[ir.Node], list[ir.Value]]:
    """Walk back from `values` through the producer of each value that `enter` accepts.

    Returns the nodes passed, in an order in which they can run, and the values stopped at.
    """
    nodes: dict[ir.Node, None] = {}
    leaves: dict[ir.Value, None] = {}
    opened: set[ir.Node] = set()
    stack: list[ir.Value | ir.Node] = [*reversed(list(values))]
    while stack:
        item = stack.pop()
        if isinstance(item, ir.Node):
            nodes[item] = None
        elif (node := item.producer()) is None or not enter(item):
            leaves[item] = None
        elif node not in opened:
            opened.add(node)
            stack += [node, *reversed(reads(node))]
    return list(nodes), list(leaves)


def is_random(node: ir.Node) -> bool:
    """Whether `node` itself may draw random numbers."""
    if node.domain:
        return False
    in_training = node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None
    return in_training or node.op_type in _RANDOM_OPERATORS


def is_deterministic(node: ir.Node) -> bool:
    """Whether `node` is known to give the same outputs for the same inputs, bodies included."""
    if node.domain or is_random(node):
        return False
    return all(is_deterministic(inner) for body in bodies(node) for inner in body)


def has_references(node: ir.Node) -> bool:
    """Whether `node` takes an attribute from the caller of its function."""
    if not node.attributes:
        return False
    return any(attr.is_ref() for inner in nested([node]) for attr in inner.attributes.values())


def reads_shape_only(node: ir.Node | None) -> bool:
    return node is not None and node.op_type in ("Shape", "Size") and not node.domain


def measured_for_a_resize(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """The tensors from whose shapes the Resizes among `nodes` get their sizes.

    ONNX Runtime refuses to load such a Resize unless it knows their ranks.
    """
    sizes = [v for node in nodes if node.op_type == "Resize" for v in node.inputs[3:] if v]
    _, sources = upstream(sizes, lambda value: not reads_shape_only(value.producer()))
    readers = (value.producer() for value in sources)
    return [value for node in readers if node for value in node.inputs if value]


class Structure:
    """The values that follow from shapes and constants alone. The `inputs` are known not to."""

    def __init__(self, inputs: Iterable[ir.Value] = ()) -> None:
        self._known = dict.fromkeys(inputs, False)

    def __contains__(self, value: ir.Value) -> bool:
        known = self._known
        stack = [value]
        while stack:
            top = stack[-1]
            node = top.producer()
            if top in known:
                stack.pop()
            elif node is None or node.op_type == "Constant":
                known[top] = constant_tensor(top) is not None
            elif reads_shape_only(node):
                known[top] = True
            elif (
                not is_deterministic(node)
                or has_references(node)
                or any(known.get(source) is False for source in reads(node))
            ):
                known[top] = False
            elif (source := next((v for v in reads(node) if v not in known), None)) is not None:
                stack.append(source)
            else:
                known[top] = True
        return known[value]
