"""Weights of 4 bits, in blocks that each have a scale. Sensitive ones get 8 bits.

blocks      a matrix's levels and scales
matrices    the distinct weights, and what their layers see on the samples
drafting    the nodes that the target takes
"""

from collections.abc import Generator, Iterator, Sequence

from graphopt import Options, Pass, Replacement, Rewriter, Target, Value
from graphopt.toolkit import Candidate, Form, Search, form_rule

from ..layers import find_layers
from ..reporting import is_quantized_already, require_opset, warn_of_no_layers
from .drafting import Drafter, has_kernels
from .matrices import Width, find_matrices, fit, is_for_speed

_BLOCKED_OPSET = 21
_MOST_RUNS = 48
# The worth of a table's bits beside those of a product, which every step reads in full.
_UNREAD = 0.01


class Int4(Form[Width]):
    """Each matrix has two candidates: 8 bits, and 4 in their place."""

    def __init__(self, rw: Rewriter) -> None:
        super().__init__(rw, "int4")
        layers, self.reasons = find_layers(rw)
        fitted = fit(rw, find_matrices(rw, layers, self.reasons))
        self._drafter = Drafter(rw, fitted)
        for width, blocks in fitted.items():
            matrix, bits = width
            if objection := self.objection(self.draft([width])):
                self.reasons |= {layer.node: objection for layer in matrix.layers}
                continue
            milder = Width(matrix, 8) if Width(matrix, 8) in self.candidates else None
            before = 8 if milder else matrix.layers[0].dtype.bitwidth
            is_unread = matrix.is_table and is_for_speed(rw)
            self.candidates[width] = Candidate(
                f"int{bits}",
                [layer.node for layer in matrix.layers],
                gain=matrix.layers[0].size * (before - bits) * (_UNREAD if is_unread else 1),
                milder=milder,
                techniques=blocks.techniques,
            )

    def draft(self, items: Sequence[Width]) -> dict[Value, Value]:
        layers = ((layer, width) for width in items for layer in width.matrix.layers)
        return {layer.output: self._drafter.layer(layer, width) for layer, width in layers}

    def choose(self, search: Search[Width]) -> Sequence[Width]:
        return search.best(_MOST_RUNS)

    def build(self, items: Sequence[Width]) -> Generator[Replacement, None, Sequence[Width]]:
        """The layers of one matrix may read each other, or lie in different graphs."""
        landed = dict.fromkeys(items, True)
        for width in items:
            for layer in width.matrix.layers:
                new = self._drafter.layer(layer, width)
                landed[width] &= yield from self.propose({layer.output: new})
        return [width for width in items if landed[width]]


@form_rule
def quantize_blocks(rw: Rewriter) -> Iterator[Int4]:
    if rw.options.int4 and not is_quantized_already(rw, "int4"):
        require_opset(rw, "int4", _needs(rw.options, rw.target))
        yield (form := Int4(rw))
        if not form.candidates:
            warn_of_no_layers(rw, "int4", form.reasons)


def _needs(options: Options, target: Target) -> int | None:
    return _BLOCKED_OPSET if options.int4 and not has_kernels(target) else None


INT4 = Pass(
    "int4",
    [quantize_blocks],
    description="Store weights in 4 bits within the accuracy budget, if --int4 asks for it",
    needs=_needs,
    lossy=True,
)
