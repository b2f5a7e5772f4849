"""The tables and sentences about accuracy, for a run or a comparison with a budget."""

from collections import Counter

from graphopt.base.units import counted
from graphopt.check.accuracy import SQNR_LIMIT, Accuracy
from graphopt.report.wording import Table

_SAMPLES = {
    "held-out": "held-out sample",
    "calibration": "calibration sample",
    "inputs": "given sample",
    "synthetic": "synthetic sample",
}


def accuracy_sentence(accuracy: Accuracy) -> str:
    verdict = "met" if accuracy.is_met else "missed"
    samples = counted(accuracy.samples, _SAMPLES[accuracy.source])
    forms = Counter(layer.form for layer in accuracy.layers).most_common()
    layers = f" Layers: {', '.join(f'{count} {form}' for form, count in forms)}." if forms else ""
    return f"Accuracy: the budget of {accuracy.min_sqnr:g} dB is {verdict} on {samples}.{layers}"


def output_table(accuracy: Accuracy) -> Table:
    rows = [
        [
            output.name,
            format_decibels(output.sqnr),
            "" if output.cosine is None else f"{output.cosine:.5f}",
            "" if output.agreement is None else f"{output.agreement:.1%}",
        ]
        for output in accuracy.outputs
    ]
    return Table(["Output", "SQNR", "Cosine", "Top-1 agreement"], rows)


def float_layer_table(accuracy: Accuracy) -> Table:
    """The layers that compute in float although they were meant not to, most sensitive first."""
    layers = [layer for layer in accuracy.layers if layer.reason]
    layers.sort(key=lambda layer: SQNR_LIMIT if layer.sqnr is None else layer.sqnr)
    rows = [[it.name, it.form, format_decibels(it.sqnr), it.reason] for it in layers]
    return Table(["Layer", "Left as", "SQNR alone", "Reason"], rows)


def format_decibels(sqnr: float | None) -> str:
    if sqnr is None:
        return ""
    return "exact" if sqnr >= SQNR_LIMIT else f"{sqnr:.1f} dB"
