"""What every form says about the layers that it leaves alone."""

from collections import Counter
from collections.abc import Iterable, Mapping

from graphopt import InputError, LayerChoice, Node, Rewriter

from ..common.naming import name_of
from .layers import Layer, all_nodes, is_quantized

SENSITIVE = "it costs too much accuracy for what it gains"


def require_opset(rw: Rewriter, form: str, least: int | None) -> None:
    if least and rw.opset < least:
        raise InputError(
            f"--{form} for {rw.target.name} needs opset {least}, and the model stayed at "
            f"{rw.opset}; pass --opset {least}"
        )


def is_quantized_already(rw: Rewriter, form: str) -> bool:
    if is_quantized(rw):
        rw.calibration.problems.append(
            f"the model is already quantized, so --{form} left it as it is; give the float one"
        )
        return True
    note_functions(rw, form)
    return False


def note_functions(rw: Rewriter, form: str) -> None:
    if rw.model.functions:
        rw.calibration.notes.append(
            f"--{form} does not look into functions; --enable inline-functions opens them"
        )


def warn_of_no_layers(rw: Rewriter, form: str, reasons: Mapping[Node, str]) -> None:
    counts = Counter(reasons.values()).most_common(3)
    causes = "; ".join(f"for {count} of its layers, {reason}" for reason, count in counts)
    rw.calibration.problems.append(
        f"--{form} quantized nothing: {causes or 'the model has no layer with constant weights'}"
    )


def float_choices(
    rw: Rewriter, reasons: Mapping[Node, str], layers: Iterable[Layer]
) -> dict[Node, LayerChoice]:
    """An entry for each node with weights, in the graph's order, as if none were quantized."""
    nodes = {*reasons, *(layer.node for layer in layers)}
    return {
        node: LayerChoice(name_of(node), node.op_type, reason=reasons.get(node, ""))
        for node in all_nodes(rw)
        if node in nodes
    }
