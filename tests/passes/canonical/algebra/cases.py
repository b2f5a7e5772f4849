"""Graphs in a few words, and what is left of them."""

import re

import numpy as np
import onnx

from graphopt.testing import assert_does_not_fire
from tests import support

END = 2**63 - 1
_LITERAL = re.compile(r"(?<=[(,]) ?(\[[-\d., e]*\]|-?\d[\d.e-]*|-inf|w\d+(?:x\d+)*)(?=[,)])")


def graph(inputs, body, opset=17, dtype=np.float32, **weights):
    """Values named y, y1, y2... are the outputs. An operand may be a number, a list, or `w3x4`
    for random weights of that shape. Operands that are spelled alike are one constant."""
    names = {}

    def name_of(literal):
        return names.setdefault(literal[1], f"literal{len(names)}")

    nodes = []
    for line in body.replace("END", str(END)).split(";"):
        head, bracket, operands = line.rpartition("(")
        nodes.append(head + _LITERAL.sub(name_of, bracket + operands))
    weights |= {name: _constant(text, dtype) for text, name in names.items()}
    model = support.parse(f"g ({inputs}) => () {{ {' '.join(nodes)} }}", opset, **weights)
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    model.graph.output.extend(v for v in inferred.graph.value_info if re.fullmatch(r"y\d*", v.name))
    return model


def _constant(text, dtype):
    if text.startswith("w"):
        return support.normal(*map(int, text[1:].split("x")), dtype=dtype)
    numbers = text.strip("[]").split(",")
    is_float = any(mark in text for mark in (".", "e", "inf"))
    array = np.array([*map(float if is_float else int, numbers)], dtype if is_float else np.int64)
    return array if text.startswith("[") else array.reshape(())


def left_of(model, feeds=None, **options):
    """The operators that remain, sorted, once plain runs have shown the result to be right."""
    return _spelled(support.optimized(model, feeds, **options))


def stays(model, feeds=None):
    return left_of(model, feeds) == _spelled(model)


def assert_stays(model, subject, reason, feeds=None):
    """No pass changes the operators, and `subject` declines for this reason."""
    assert stays(model, feeds)
    assert_does_not_fire(subject, model, because=reason)


def _spelled(model):
    return " ".join(sorted(support.operators(model).elements()))
