"""`python -m benchmarks.large_model` measures a 5 GB model. This guards what it rests on."""

import tracemalloc

import graphopt
from benchmarks import large_model


def test_rewritten_weights_do_not_pile_up_in_memory(tmp_path, monkeypatch):
    width, layers = 384, 24
    monkeypatch.setattr(large_model, "WIDTH", width)
    monkeypatch.setattr(large_model, "LAYER_BYTES", 4 * width * width)
    large_model.build(tmp_path / "warm.onnx", 1, batch_norm=True)
    large_model.build(tmp_path / "m.onnx", layers, batch_norm=True)
    graphopt.optimize(tmp_path / "warm.onnx")  # so that imports are not counted
    tracemalloc.start()
    try:
        result = graphopt.optimize(tmp_path / "m.onnx", passes="clean-up,fold-batch-norm")
        result.save(tmp_path / "out.onnx")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "BatchNormalization" not in result.report.after.operators
    assert peak < 0.6 * layers * large_model.LAYER_BYTES
