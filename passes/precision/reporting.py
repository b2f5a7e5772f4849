"""What every form says about a model that it leaves alone."""

from collections import Counter

from graphopt import InputError, Node, Rewriter

from .layers import is_quantized


def require_opset(rw: Rewriter, form: str, least: int | None) -> None:
    """Unless the user set the opset, the run has tried to raise it already."""
    if least and rw.opset < least:
        needs = f"--{form} for {rw.target.name} needs opset {least}"
        if rw.options.opset is not None:
            raise InputError(f"{needs}; pass --opset {least}, or leave out --opset")
        raise InputError(
            f"{needs}, and this model does not work there in ONNX Runtime; "
            "use --target ort-cpu, whose operators need no newer opset"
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


def warn_of_no_layers(rw: Rewriter, form: str, reasons: dict[Node, str]) -> None:
    counts = Counter(reasons.values()).most_common(3)
    causes = "; ".join(f"for {count} of its layers, {reason}" for reason, count in counts)
    rw.calibration.problems.append(
        f"--{form} quantized nothing: {causes or 'the model has no layer with constant weights'}"
    )
