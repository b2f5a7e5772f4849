"""Run by the Python of one release: prints its registry, and which models of a folder it loads."""

import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as registry


def works(path):
    """It loads, and runs too if inputs lie beside it."""
    options, inputs = ort.SessionOptions(), path.with_suffix(".npz")
    options.log_severity_level = 4
    try:
        session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        if inputs.exists():
            session.run(None, dict(np.load(inputs)))
    except Exception:
        return False
    return True


schemas = [
    {
        "domain": schema.domain,
        "name": schema.name,
        "since": schema.since_version,
        "attributes": list(schema.attributes),
        "input": [formal.typeStr for formal in schema.inputs],
        "output": [formal.typeStr for formal in schema.outputs],
    }
    for schema in registry.get_all_operator_schema()
]
kernels = [
    [kernel.domain, kernel.op_name, *kernel.version_range, kernel.type_constraints]
    for kernel in registry.get_all_opkernel_def()
    if kernel.provider == "CPUExecutionProvider"
]
working = [path.stem for path in Path(sys.argv[1]).glob("*.onnx") if works(path)]
answer = {"version": ort.__version__, "schemas": schemas, "kernels": kernels, "working": working}
Path(sys.argv[2]).write_text(json.dumps(answer))
