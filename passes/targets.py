"""The built-in targets."""

from graphopt import Target

_EVERYWHERE = (
    "clean-up",
    "fold-constants",
    "fold-batch-norm",
)

TARGETS = [
    Target("portable", "The smallest, cleanest graph in standard operators", _EVERYWHERE),
    Target("ort-cpu", "The lowest latency in ONNX Runtime on a CPU", _EVERYWHERE),
    Target("ort-cuda", "The fused kernels of ONNX Runtime's CUDA provider", _EVERYWHERE),
    Target("tensorrt", "Standard operators that TensorRT's parser supports", _EVERYWHERE),
]
