"""An optimizer for ONNX models that checks every rewrite in ONNX Runtime."""
