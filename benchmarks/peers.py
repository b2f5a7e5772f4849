"""Runs another optimizer with its default settings and no checking.

    python benchmarks/peers.py TOOL MODEL OUT

Each tool reads and writes the files itself, which is its leanest way, and is imported by its own
function, so that a run pays for no other's import.
"""

import sys
from pathlib import Path


def onnxsim(source: str, destination: str) -> None:
    from onnxsim import simplify

    simplify(source, certify=False, output_path=destination)


def onnxslim(source: str, destination: str) -> None:
    from onnxslim import slim

    slim(source, destination)


def onnxscript(source: str, destination: str) -> None:
    import onnx_ir
    from onnxscript.optimizer import optimize

    model = optimize(onnx_ir.load(source))
    onnx_ir.external_data.load_to_model(model)
    onnx_ir.save(model, destination)


def onnxruntime(source: str, destination: str) -> None:
    """ONNX Runtime's offline optimizer, at the level whose output is meant to be portable."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = destination
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", f"{Path(destination).name}.data"
    )
    ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


PEERS = {peer.__name__: peer for peer in (onnxsim, onnxslim, onnxscript, onnxruntime)}

if __name__ == "__main__":
    tool, source, destination = sys.argv[1:]
    PEERS[tool](source, destination)
