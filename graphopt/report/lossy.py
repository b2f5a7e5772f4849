"""The tables and sentences about accuracy, for a run or a comparison with a budget."""

from collections import Counter

from graphopt.accuracy.metrics import SQNR_LIMIT, Accuracy
from graphopt.base.units import counted
from graphopt.report.wording import Table

_SAMPLES = {
    "held-out": ("held-out sample", ""),
    "steering": ("sample", " that also steered the search: there were too few to hold out"),
    "calibration": ("calibration sample", ", not held out: there were too few"),
    "inputs": ("given sample", ""),
    "synthetic": ("synthetic sample", ", and was not measured on real data"),
}


def accuracy_sentence(accuracy: Accuracy) -> str:
    verdict = "met" if accuracy.is_met else "missed" if accuracy.shortfall else "unchecked"
    kind, caveat = _SAMPLES[accuracy.source]
    samples = counted(accuracy.samples, kind) + caveat
    forms = Counter(layer.form for layer in accuracy.layers).most_common()
    layers = (
        f" Layers: {', '.join(f'{count} in {form}' for form, count in forms)}." if forms else ""
    )
    return f"Accuracy: the budget of {budget_terms(accuracy)} is {verdict} on {samples}.{layers}"


def budget_terms(accuracy: Accuracy) -> str:
    outputs = accuracy.outputs
    terms = [f"{out.min_sqnr:g} dB" for out in outputs if out.min_sqnr is not None]
    terms += [f"{out.max_kl:g} nats" for out in outputs if out.max_kl is not None]
    shares = (out.min_agreement for out in outputs if out.min_agreement is not None)
    terms += [f"{100 * share:g}% agreement" for share in shares]
    if accuracy.metric is not None:
        terms.append(f"{accuracy.max_metric:g} by the metric (it is {accuracy.metric:.3g})")
    *first, last = dict.fromkeys(terms or [""])
    return " and ".join(filter(None, [", ".join(first), last]))


def output_table(accuracy: Accuracy) -> Table:
    rows = [
        [
            output.name,
            "nothing compared" if output.compared == 0 else format_decibels(output.sqnr),
            "" if output.cosine is None else f"{output.cosine:.5f}",
            "" if output.agreement is None else f"{output.agreement:.1%}",
        ]
        for output in accuracy.outputs
    ]
    headings = ["Output", "SQNR", "Cosine", "Top-1 agreement"]
    if any(output.kl is not None for output in accuracy.outputs):
        headings.append("KL, nats")
        for row, output in zip(rows, accuracy.outputs, strict=True):
            row.append("" if output.kl is None else f"{output.kl:.3g}")
    return Table(headings, rows)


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
