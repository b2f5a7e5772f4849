"""Checking rewrites and whole models in ONNX Runtime."""
