import os

# ONNX Runtime reads this when it is imported, which some tests do themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
