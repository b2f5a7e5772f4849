"""OpenVINO on the CPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

# Importing it would send telemetry. Older versions heed only the second.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", CI="true")

import openvino as ov

# Left alone it computes in 16 bits where the CPU can, and rounds activations and caches to 8.
_IN_FLOAT32 = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "KV_CACHE_PRECISION": "f32",
}


def version() -> str:
    return str(ov.__version__).partition("-")[0]


def load(path: str, settings: Any) -> Callable[[dict[str, Any]], Any]:
    threads = {"INFERENCE_NUM_THREADS": settings.threads, "ENABLE_CPU_PINNING": False}
    model = ov.Core().compile_model(path, "CPU", {**_IN_FLOAT32, **threads})
    request = model.create_infer_request()
    taken = {name for port in model.inputs for name in port.get_names()}

    def run(feeds: dict[str, Any]) -> Any:
        return list(request.infer({name: feeds[name] for name in taken & feeds.keys()}).values())

    return run
