"""A result of `--target openvino --int8 auto` in OpenVINO, beside NNCF's default quantization.

    python benchmarks/beside_nncf.py DIR/NAME.onnx RESULT.onnx

DIR is the corpus, with its samples. It needs an environment with nncf and openvino. Speed-ups are
the median ratio of CPU times, interleaved, on one thread and on the evaluation samples.
"""

import sys
import time
from pathlib import Path

sys.modules["openvino_telemetry"] = None  # Both then take a stand-in that sends nothing.

import nncf  # noqa: E402
import numpy as np  # noqa: E402
import openvino as ov  # noqa: E402

SETTINGS = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}


def samples(folder: Path) -> list[dict[str, np.ndarray]]:
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


def timed(model: ov.CompiledModel, feeds: dict[str, np.ndarray]) -> tuple[np.ndarray, float]:
    model(feeds)  # The first run at each size compiles kernels.
    start = time.process_time()
    return model(feeds)[0].astype(float).ravel(), time.process_time() - start


source, result = map(Path, sys.argv[1:])
core, calibration = ov.Core(), nncf.Dataset(samples(source.with_suffix(".calibration")))
peer = nncf.quantize(core.read_model(source), calibration)
models = [core.compile_model(each, "CPU", SETTINGS) for each in (source, result, peer)]
runs = [[timed(it, feeds) for it in models] for feeds in samples(source.with_suffix(".evaluation"))]
exact, *others = ([run[at] for run in runs] for at in range(len(models)))
for name, found in zip(("graphopt", "NNCF"), others, strict=True):
    old, new = (np.concatenate([output for output, _ in side]) for side in (exact, found))
    ratio = np.median([a / b for (_, a), (_, b) in zip(exact, found, strict=True)])
    sqnr = 10 * np.log10(np.sum(old**2) / np.sum((old - new) ** 2))
    print(f"| {source.stem} | {name} | {ratio:.2f}x | {sqnr:.1f} dB |")
