"""float16, for the weights and the arithmetic that can bear it.

ports       which operands and results of a node can be float16
sums        how long the sums of a node are
unbounded   the values whose range no sample shows
hazards     which nodes must stay float32, whatever the samples show
attention   masks for the fused kernels
drafting    a graph with some of its nodes in float16, at the fewest Casts
"""

from collections.abc import Generator, Iterator, Sequence

from graphopt import DataType, Node, Options, Pass, Replacement, Rewriter, Target, Value
from graphopt.toolkit import Candidate, Form, form_rule

from ...common.uses import readers
from ..reporting import note_functions
from .drafting import Drafter, weight_bytes
from .hazards import Hazards
from .unbounded import LARGEST, peak

# From here on, a LayerNorm is one node, whose kernel squares and sums in float32.
_FUSED_NORM_OPSET = 17
# Where nodes compute in float16 they convert their own weights, and a Cast has to be worth more.
_LEAST_STORED = {False: 64, True: 4096}
# The weights have first call on the budget, since they are most of the size.
_NODE_WORTH, _WORTH_OF_A_WEIGHT = 1000, 100
_QUANTIZERS = ("DequantizeLinear", "QuantizeLinear", "QLinearConv", "QLinearMatMul")
_NOTHING = "--float16 converted nothing: the model has no float32 weights or arithmetic for it"
_NO_WEIGHTS = (
    "--float16 converted nothing: the model has no float32 weights for it, and this target "
    "converts arithmetic only with --set float16.arithmetic=true"
)


class Float16(Form[Node | Value]):
    """A weight can be stored in float16, and a node can compute in it."""

    def __init__(self, rw: Rewriter, computes: bool) -> None:
        super().__init__(rw, "float16")
        self._hazards = hazards = Hazards(rw, computes)
        self._computes = computes
        self._drafter, self.reasons = Drafter(rw, hazards), hazards.reasons
        operands = (value for node in rw.model.graph.all_nodes() for value in node.inputs if value)
        for weight in dict.fromkeys(operands):
            if size := self._storable_size(weight):
                self.candidates[weight] = Candidate(
                    "weights",
                    [weight],
                    size * _WORTH_OF_A_WEIGHT,
                    is_minor=computes,
                )
        for node in hazards.ports:
            size = weight_bytes(rw, node)
            is_minor = not size or rw.options.int4
            self.candidates[node] = Candidate(
                "float16", [node], _NODE_WORTH + size, is_minor=is_minor
            )

    def draft(self, items: Sequence[Node | Value]) -> dict[Value, Value]:
        weights, nodes = self._sorted(items)
        return self._drafter.stored(weights) | self._drafter.converted(nodes)

    def draft_alone(self, item: Node | Value) -> dict[Value, Value]:
        if isinstance(item, Node):
            return self._drafter.converted([item])
        return self._drafter.stored([item])

    def build(
        self, items: Sequence[Node | Value]
    ) -> Generator[Replacement, None, Sequence[Node | Value]]:
        (weights, nodes), main = self._sorted(items), self.rw.model.graph
        for item in {*items} - {*weights, *nodes}:
            del self.candidates[item]
        landed: list[Node | Value] = [*weights]
        graphs = [main, *main.subgraphs()]
        # Bodies go first, while the outer values that they read are still the old ones.
        for graph in reversed(graphs):
            own = [node for node in nodes if node.graph is graph]
            if own and (yield from self.propose(self._drafter.converted(own))):
                landed += own
        for graph in graphs:
            if left := [weight for weight in weights if weight.graph is graph]:
                yield from self.propose(self._drafter.stored(left))
        return landed

    def report_that_none_fits(self) -> None:
        if not (self.rw.options.int4 or self.rw.options.int8):
            super().report_that_none_fits()
        self.rw.calibration.problems.append(_NOTHING)

    def _sorted(self, items: Sequence[Node | Value]) -> tuple[list[Value], list[Node]]:
        """The weights, and the nodes that are worth their Casts."""
        nodes = self._drafter.with_fewest_casts([item for item in items if isinstance(item, Node)])
        return [item for item in items if isinstance(item, Value)], nodes

    def _storable_size(self, weight: Value) -> int:
        rw, tensor = self.rw, self.rw.tensor(weight)
        if tensor is None or tensor.dtype != DataType.FLOAT or weight.is_graph_output():
            return 0
        # A quantizer's scale has to be a constant for a runtime to see the pattern.
        is_exact = tensor.size < _LEAST_STORED[self._computes] or any(
            self._hazards.needs_exact_weights(node)
            or node.op_type in _QUANTIZERS
            or not rw.calibration.reaches(node)
            for node in readers(weight)
        )
        return 0 if is_exact or not peak(rw, weight) <= LARGEST else tensor.size


@form_rule
def to_float16(rw: Rewriter, *, arithmetic: bool = False) -> Iterator[Float16]:
    if rw.options.float16:
        if computes := arithmetic or rw.target.computes_in_half:
            rw.calibration.require_ranges("--float16")
        note_functions(rw, "float16")
        if not (form := Float16(rw, computes)).candidates:
            rw.calibration.problems.append(_NOTHING if computes else _NO_WEIGHTS)
        yield form


def _needs(options: Options, target: Target) -> int | None:
    return _FUSED_NORM_OPSET if options.float16 and target.computes_in_half else None


FLOAT16 = Pass(
    "float16",
    [to_float16],
    description="Convert to float16 within the accuracy budget, if --float16 asks for it",
    needs=_needs,
    lossy=True,
)
