"""Mutants of the rewrites that the built-in passes make of generated graphs.

The long run is `python -m tests.mutants.generated --count 1200`.
"""

import argparse
import copy
import itertools
import tempfile
from collections import Counter
from contextlib import suppress

import numpy as np
import onnx
from onnx import numpy_helper

import graphopt
from tests.generated import for_examples
from tests.support import propose, run

SIBLINGS = [
    "Add Sub Mul Max",
    "Div Mul",
    "Min Max",
    "Relu Abs Identity Softplus",
    "Sigmoid HardSigmoid Tanh",
    "Gelu HardSwish Relu",
    "ReduceMean ReduceSum ReduceMax",
    "Softmax LogSoftmax",
    "Greater GreaterOrEqual Less",
]
SCALES = (1, 0.01, 30)
MUTANTS_OF_ONE_RESULT = 4


def nudged(array, rng):
    """One element off by a little, or two that have changed places."""
    flat = array.copy().ravel()
    at, other = rng.integers(flat.size, size=2)
    if flat.dtype.kind != "f":
        flat[at] = ~flat[at] if flat.dtype == bool else flat[at] + (1 if flat[at] < 2**31 else -1)
    elif rng.random() < 0.6 or flat[at] == flat[other]:
        flat[at] = flat[at] * rng.choice([1.01, 0.9, -1, 0]) if flat[at] else 0.01
    else:
        flat[[at, other]] = flat[[other, at]]
    return flat.reshape(array.shape)


def mutate(model, before, rng):
    """`model` with one small fault in a node that `before` does not have."""
    mutant, known = copy.deepcopy(model), [node.SerializeToString() for node in before.graph.node]
    nodes = [node for node in mutant.graph.node if node.SerializeToString() not in known]
    node = nodes[rng.integers(len(nodes))]
    weights = [t for t in mutant.graph.initializer if t.name in node.input and np.prod(t.dims)]
    numbers = [a for a in node.attribute if a.type in (a.INT, a.INTS, a.FLOAT) and a.name != "to"]
    others = [n for row in map(str.split, SIBLINGS) if node.op_type in row for n in row]
    choices = [*weights, *numbers, *(name for name in others if name != node.op_type)]
    choices += [None] * (len(node.input) > 1)
    choice = choices[rng.integers(len(choices))]
    if choice is None:
        node.input[:2] = node.input[1::-1]
    elif isinstance(choice, str):
        node.op_type = choice
    elif isinstance(choice, onnx.TensorProto):
        array = nudged(numpy_helper.to_array(choice), rng)
        choice.CopyFrom(numpy_helper.from_array(array, choice.name))
    elif choice.type == choice.FLOAT:
        choice.f = choice.f * rng.choice([1.02, 10]) or 0.1
    elif choice.type == choice.INT:
        choice.i += rng.choice([-1, 1]) if choice.i else 1
    else:
        choice.ints[:] = rng.permutation(choice.ints) + (len(set(choice.ints)) == 1)
    return mutant


def changes_a_result(right, mutant, samples):
    """By plain runs. A mutant that does not run at all is too easy, and does not count."""
    for sample, scale in itertools.product(samples, SCALES):
        feeds = {k: np.asarray(x * scale) if x.dtype.kind == "f" else x for k, x in sample.items()}
        for want, got in zip(run(right, feeds), run(mutant, feeds), strict=True):
            if want.shape != got.shape:
                return True
            margin = 1e-4 * np.abs(np.nan_to_num(want)).max(initial=0) * (want.dtype.kind == "f")
            if not np.allclose(got, want, 0, margin, equal_nan=True):
                return True
    return False


def outcomes(count, seed, show=None):
    """How often each (verdict, method) came up, for `count` mutants that change a result."""
    rng, found = np.random.default_rng(seed), Counter()

    def attempt(example):
        if found.total() >= count:
            return
        target = rng.choice(["portable", "ort-cpu"])
        opset = example.model.opset_import[0].version
        right = graphopt.optimize(example.model, target=str(target), opset=opset).model
        for _ in range(MUTANTS_OF_ONE_RESULT):
            mutant = None
            with suppress(Exception):
                drawn = mutate(right, example.model, rng)
                mutant = drawn if changes_a_result(right, drawn, example.samples) else None
            if mutant is not None:
                record, _ = propose(example.model, mutant, reproducers=folder)
                found[record.verdict.value, record.method.value] += 1
                if show and record.committed:
                    show(example.model, right, mutant)

    with tempfile.TemporaryDirectory() as folder:
        for start in itertools.count(1000 * seed):
            if found.total() >= count:
                break
            for_examples(attempt, count=20, start=start, max_steps=6, dtypes=["float32"])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()

    def show(*models):
        print("Missed:", *(onnx.printer.to_text(model.graph) for model in models), sep="\n")

    found = outcomes(arguments.count, arguments.seed, show)
    print(f"{found['rejected', 'sampled']} of {found.total()} mutants were caught: {dict(found)}")


if __name__ == "__main__":
    main()
