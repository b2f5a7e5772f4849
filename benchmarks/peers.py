"""Runs another optimizer with its default settings and no checking.

    python benchmarks/peers.py TOOL MODEL OUT

Each tool is imported by its own function, so that a run pays for no other's import.
"""

import sys
from pathlib import Path

import onnx


def onnxsim(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxsim import simplify

    return simplify(model, certify=False)[0]


def onnxslim(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxslim import slim

    return slim(model)


def onnxscript(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxscript.optimizer import optimize

    return optimize(model)


PEERS = {peer.__name__: peer for peer in (onnxsim, onnxslim, onnxscript)}

if __name__ == "__main__":
    tool, source, destination = sys.argv[1:]
    onnx.save(PEERS[tool](onnx.load(source)), Path(destination))
