"""The table of what each release of ONNX Runtime loads."""
