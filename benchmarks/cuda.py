"""Latency on a CUDA GPU, beside the original and ONNX Runtime's own tools.

python -m benchmarks.cuda DIR [--models A,B] [--batches 1,16] [--cuda-graph]
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime as ort

from .models import Feeds, add_corpus_arguments, read_feeds, selected_models
from .process import CommandFailed, measure
from .tables import print_table, progress
from .tools import graphopt_command
from .variants import batched, free_axes

_ROUNDS, _RUNS = 15, 5
_PEERS = ("original", "prefer_nhwc", "transformer script")


def bound_run(path: Path, feeds: Feeds, **settings: str) -> Callable[[], None]:
    provider = ("CUDAExecutionProvider", settings)
    session = ort.InferenceSession(str(path), providers=[provider], enable_fallback=False)
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array, "cuda"))
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")

    def run() -> None:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    run()
    return run


def race(entries: dict[str, tuple[Path, dict]], feeds: Feeds, captured: bool) -> dict[str, float]:
    """Median milliseconds, interleaved. An entry that does not run is left out."""
    runs, capture = {}, {"enable_cuda_graph": f"{captured:d}"}
    for label, (path, settings) in entries.items():
        try:
            runs[label] = bound_run(path, feeds, **settings, **capture)
        except Exception as error:
            progress(f"{label} does not run: {str(error)[:120]}")
    times = {label: [] for label in runs}
    for _ in range(_ROUNDS):
        for label, run in runs.items():
            start = time.perf_counter()
            for _ in range(_RUNS):
                run()
            times[label].append((time.perf_counter() - start) / _RUNS * 1000)
    return {label: statistics.median(each) for label, each in times.items()}


def entries_for(source: Path, inputs: Path, folder: Path) -> dict[str, tuple[Path, dict]]:
    ours, theirs = folder / "graphopt.onnx", folder / "script.onnx"
    measure(graphopt_command(source, ours, "--target", "ort-cuda", "--inputs", inputs))
    script = [sys.executable, "-m", "onnxruntime.transformers.optimizer", "--use_gpu"]
    try:
        measure([*script, "--input", source, "--output", theirs])
    except CommandFailed as failure:
        progress(f"the transformer script failed: {failure}")
    paths = (source, {}), (source, {"prefer_nhwc": "1"}), (theirs, {}), (ours, {})
    return dict(zip((*_PEERS, "graphopt"), paths, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_corpus_arguments(parser)
    parser.add_argument("--batches", metavar="N,M", default="1,16")
    parser.add_argument("--cuda-graph", action="store_true")
    args = parser.parse_args()
    ort.preload_dlls()
    rows, ratios = [], []
    for model in selected_models(parser, args):
        with tempfile.TemporaryDirectory() as folder:
            entries = entries_for(model.path, model.inputs, Path(folder))
            for batch in map(int, args.batches.split(",")):
                feeds = batched(read_feeds(model.inputs), free_axes(model), batch)
                times = race(entries, feeds, args.cuda_graph)
                cells = [f"{times[label]:.3g}" if label in times else "" for label in entries]
                rows.append([model.name, str(batch), *cells])
                if (peers := [times[p] for p in _PEERS if p in times]) and "graphopt" in times:
                    ratios.append(min(peers) / times["graphopt"])
    if not ratios:
        sys.exit("nothing ran; this benchmark needs a CUDA GPU")
    print_table("Median ms", ["Model", "Batch", *_PEERS, "graphopt"], rows)
    print(f"Over the best peer: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
