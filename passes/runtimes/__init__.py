"""The built-in runtimes. Each driver is run by its runtime's Python, and is never imported here."""

from pathlib import Path

from graphopt import Runtime


def _runtime(name: str, description: str, *, runs: bool = True) -> Runtime:
    driver = Path(__file__).with_name(f"in_{name}.py")
    return Runtime(name, driver, description, install=f'pip install ".[{name}]"', runs=runs)


RUNTIMES = [
    Runtime("onnxruntime", Path(__file__).with_name("in_onnxruntime.py"), "ONNX Runtime"),
    _runtime("openvino", "OpenVINO on the CPU, in float32"),
    _runtime("opencv", "OpenCV's dnn module"),
    _runtime("tensorrt", "TensorRT for RTX, which builds an engine with no GPU", runs=False),
]
