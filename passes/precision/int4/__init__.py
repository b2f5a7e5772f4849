"""Weights of 4 bits, in blocks that each have a scale. Sensitive ones get 8 bits.

blocks      a matrix's levels and scales
matrices    the distinct weights, and what their layers see on the samples
drafting    the nodes that the target takes
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from graphopt import (
    Options,
    Pass,
    Replacement,
    Rewrite,
    Rewriter,
    Target,
    Value,
    graph_rule,
)
from graphopt.toolkit import Search

from ..layers import find_layers
from ..reporting import (
    SENSITIVE,
    float_choices,
    is_quantized_already,
    require_opset,
    warn_of_no_layers,
)
from .drafting import BLOCKED_OPSET, Drafter
from .matrices import Matrix, find_matrices, fit

_MOST_RUNS = 48


@graph_rule
def quantize_blocks(rw: Rewriter) -> Iterator[Replacement]:
    if not rw.options.int4 or rw.graph is not rw.model.graph or is_quantized_already(rw, "int4"):
        return
    require_opset(rw, "int4", BLOCKED_OPSET)
    layers, reasons = find_layers(rw)
    matrices = find_matrices(rw, layers, reasons)
    choices = float_choices(rw, reasons, layers)
    if matrices:
        drafter = Drafter(rw, fit(rw, matrices))
        widths, sqnr = _widths(rw, matrices, drafter)
        for matrix in matrices:
            bits = widths.get(matrix)
            for layer in matrix.layers:
                choices[layer.node] = replace(
                    choices[layer.node],
                    form=f"int{bits}" if bits else "float",
                    reason="" if bits == 4 else SENSITIVE,
                    sqnr=sqnr.get(matrix),
                    techniques=drafter.techniques(matrix, bits),
                )
                if bits:
                    rw.graph, new = (
                        layer.output.graph or rw.graph,
                        drafter.layer(layer, matrix, bits),
                    )
                    yield (rewrite := Rewrite({layer.output: new}, error=math.inf))
                    drafter.successors[layer.output] = new if rewrite.committed else layer.output
    else:
        warn_of_no_layers(rw, "int4", reasons)
    rw.calibration.choices += choices.values()


def _widths(
    rw: Rewriter, matrices: Sequence[Matrix], drafter: Drafter
) -> tuple[dict[Matrix, int], dict[Matrix, float]]:
    """The bits of each matrix: 4 beside others of 8, or if that is too coarse, 8 beside floats."""

    def draft(widths: Mapping[Matrix, int]) -> dict[Value, Value]:
        return {
            layer.output: drafter.layer(layer, matrix, bits)
            for matrix, bits in widths.items()
            for layer in matrix.layers
        }

    def search(bits: int, others: Mapping[Matrix, int]) -> Search[Matrix]:
        return Search(
            rw,
            rw.calibration,
            matrices,
            lambda chosen: draft({**others, **dict.fromkeys(chosen, bits)}),
            lambda chosen: {matrix: float(matrix.layers[0].size) for matrix in chosen},
            lambda matrix: draft({matrix: bits}),
        )

    wide = dict.fromkeys(matrices, 8)
    narrowing = search(4, wide)
    if (chosen := narrowing.best(_MOST_RUNS)) or narrowing.used([]) <= 1:
        return wide | dict.fromkeys(chosen, 4), narrowing.sqnr
    storing = search(8, {})
    if not (chosen := storing.best(_MOST_RUNS)):
        raise rw.calibration.out_of_reach("int4")
    return dict.fromkeys(chosen, 8), storing.sqnr


def _needs(options: Options, target: Target) -> int | None:
    return BLOCKED_OPSET if options.int4 else None


INT4 = Pass(
    "int4",
    [quantize_blocks],
    description="Store weights in 4 bits within the accuracy budget, if --int4 asks for it",
    needs=_needs,
    lossy=True,
)
