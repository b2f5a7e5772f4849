"""Choosing the execution provider, by really running something on it."""

from functools import cache

import numpy as np
import onnx

from graphopt.base.errors import InputError, UncheckedError
from graphopt.base.installation import wheel_conflict
from graphopt.base.spelling import unknown
from graphopt.base.types import Aside
from graphopt.ort.devices import PROVIDER_NAMES, cuda_driver, device_name
from graphopt.ort.session import probe_provider
from graphopt.ort.worker import WORKER, WorkerError

_PROBE_SECONDS = 120
_REMEDIES = {
    "cuda": "it needs an NVIDIA GPU, a driver for CUDA 13, and graphopt's `cuda` extra "
    "(pip install '.[cuda]' in graphopt's folder)",
    "webgpu": "it needs graphopt's `webgpu` extra (pip install '.[webgpu]' in graphopt's folder), "
    "and a GPU with its driver or the software Vulkan driver that docs/gpu.md describes",
}


def choose_provider(requested: str) -> tuple[str, str]:
    """The provider to check on, and a note if `auto` had to fall back."""
    if requested not in ("auto", *PROVIDER_NAMES):
        raise InputError(unknown("provider", requested, ["auto", *PROVIDER_NAMES]))
    if requested == "auto":
        # Without the driver a probe can only fail, after loading large libraries.
        if cuda_driver() is not None and _obstacle("cuda") is None:
            return "cuda", ""
        cause = f": {conflict}" if (conflict := wheel_conflict()) else ""
        note = f"CUDA does not run here, so the checks ran on the CPU{cause}"
        return "cpu", note if conflict or cuda_driver() is not None else Aside(note)
    if requested != "cpu" and (obstacle := _obstacle(requested)):
        raise UncheckedError(
            f"the {requested} provider does not run here: "
            f"{wheel_conflict() or _REMEDIES[requested]}; "
            f"or use --provider cpu. ONNX Runtime said: {obstacle[:200]}"
        )
    return requested, ""


def require_opset(version: int) -> None:
    if _obstacle("cpu", version) is not None:
        raise InputError(
            f"the installed ONNX Runtime cannot load opset {version}, so nothing could be checked; "
            "choose a lower --opset, or install a newer ONNX Runtime"
        )


@cache
def device_of(provider: str) -> str:
    """The hardware behind a provider that is known to run."""
    if provider == "cpu":
        return device_name(provider)
    return WORKER.call(_PROBE_SECONDS, device_name, provider)


@cache
def _obstacle(provider: str, opset: int = 17) -> str | None:
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]>'
        "probe (float[1,1,4,4] x, float[1,1,2,2] w) => (float[1,1,3,3] y) { y = Conv(x, w) }"
    )
    feeds = {"x": np.ones((1, 1, 4, 4), np.float32), "w": np.ones((1, 1, 2, 2), np.float32)}
    try:
        return WORKER.call(
            _PROBE_SECONDS, probe_provider, provider, model.SerializeToString(), feeds
        )
    except WorkerError as error:
        return str(error)
