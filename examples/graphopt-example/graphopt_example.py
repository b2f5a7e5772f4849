"""An example plugin: a pass with an option, a target that runs it, a gate, and a runtime."""

from pathlib import Path

import graphopt
from graphopt import Array, Candidate, Decline, Replacement, Rewriter, Value, const, op


@graphopt.rule(op.Pow("x", const("exponent")))
def power_to_product(rw: Rewriter, x: Value, exponent: Array, *, highest: int = 3) -> Replacement:
    if exponent.ndim != 0 or exponent.item() not in range(2, highest + 1):
        return Decline(f"the exponent is not a whole number from 2 to {highest}")
    if not rw.dtype(x).is_floating_point():
        return Decline("integer powers overflow differently")
    product = x
    for _ in range(int(exponent) - 1):
        product = rw.op.Mul(product, x)
    return product


EXPAND_POWERS = graphopt.Pass(
    "expand-powers", [power_to_product], description="Write small powers as products"
)


def check_doc_string(candidate: Candidate, required: bool) -> str | None:
    if required and not candidate.model.doc_string:
        return "the model has no doc string"
    return None


@graphopt.hookimpl
def graphopt_passes() -> list[graphopt.Pass]:
    return [EXPAND_POWERS]


@graphopt.hookimpl
def graphopt_targets() -> list[graphopt.Target]:
    passes = ["clean-up", "fold-constants", "expand-powers"]
    return [graphopt.Target("no-pow", "A runtime whose Pow is slow", passes)]


@graphopt.hookimpl
def graphopt_gates() -> list[graphopt.Gate]:
    return [graphopt.Gate("documented", check_doc_string)]


@graphopt.hookimpl
def graphopt_runtimes() -> list[graphopt.Runtime]:
    driver = Path(__file__).with_name("graphopt_example_tract.py")
    return [graphopt.Runtime("tract", driver, "Sonos' tract", install="pip install tract")]
