"""Runs ONNX Runtime's quantizer with one of its two fastest recipes.

    python benchmarks/ort_quantizer.py dynamic|static MODEL CALIBRATION_DIR OUT

Both are per channel, which needs opset 13, and follow its own pre-processing. Its defaults are
slower, less accurate, or both.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

PER_CHANNEL_OPSET = 13


class Samples(quantization.CalibrationDataReader):
    def __init__(self, folder: str) -> None:
        self._paths = iter(sorted(Path(folder).glob("*.npz")))

    def get_next(self) -> dict[str, np.ndarray] | None:
        path = next(self._paths, None)
        return path and dict(np.load(path))


def prepare(source: str, destination: Path) -> None:
    model = onnx.load(source)
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    if opset < PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    onnx.save(model, destination)
    del model
    quantization.quant_pre_process(destination, destination, skip_symbolic_shape=True)


def main(recipe: str, source: str, calibration: str, destination: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        prepare(source, prepared)
        if recipe == "dynamic":
            quantization.quantize_dynamic(
                prepared, destination, per_channel=True, op_types_to_quantize=["MatMul", "Gemm"]
            )
        else:
            quantization.quantize_static(
                prepared,
                destination,
                Samples(calibration),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
