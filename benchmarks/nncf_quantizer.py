"""NNCF's default quantization, as the peer of `--target openvino --int8 auto`.

    python benchmarks/nncf_quantizer.py MODEL.onnx CALIBRATION_DIR OUT.xml

It needs an environment with nncf and openvino.
"""

import os
import sys
from pathlib import Path

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", CI="true", NNCF_CI="1")

import nncf
import numpy as np
import openvino as ov

source, folder, destination = sys.argv[1:]
samples = [dict(np.load(path)) for path in sorted(Path(folder).glob("*.npz"))]
quantized = nncf.quantize(ov.Core().read_model(source), nncf.Dataset(samples))
ov.save_model(quantized, destination, compress_to_fp16=False)
