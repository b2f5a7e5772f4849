"""The fused kernels of ONNX Runtime's CUDA provider, and their limits."""
