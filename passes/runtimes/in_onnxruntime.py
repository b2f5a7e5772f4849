"""ONNX Runtime of any version, with its default optimizations."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort


def version() -> str:
    return str(ort.__version__)


def load(path: str, settings: Any) -> Callable[[dict[str, Any]], Any]:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = settings.threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for library in settings.custom_ops:
        options.register_custom_ops_library(library)
    # Whoever has installed the DirectML build deploys on that.
    wanted = [f"{each}executionprovider" for each in (settings.provider, "dml", "cpu")]
    providers = [name for name in ort.get_available_providers() if name.lower() in wanted]
    session = ort.InferenceSession(path, options, providers)
    return lambda feeds: session.run(settings.outputs, feeds)
