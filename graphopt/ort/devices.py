"""What differs between execution providers: how each is set up, named, and fails."""

import contextlib
import ctypes
import platform
import re
import sys
from functools import cache
from typing import Any

PROVIDER_NAMES = ("cpu", "cuda", "webgpu")
CPU_PROVIDER = "CPUExecutionProvider"

# Faults of the device or its libraries, which say nothing about the model that met them.
_DEVICE_FAULT = re.compile(
    r"(CUDA|CUDNN|CUDNN_FE|CUBLAS|CURAND|CUFFT) (failure|error)|(CUDNN|CUBLAS)_STATUS_"
    r"|CUDNN Frontend|WebGPU (validation|device)|Failed to (create|get) a WebGPU"
    r"|\bdevice\W* (is |was )?lost|VK_ERROR_|limits_\.max",
    re.IGNORECASE,
)


@cache
def onnxruntime() -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(4)
    return onnxruntime


def select_provider(
    provider: str, options: Any, *, tf32: bool, timed: bool = False, captured: bool = False
) -> list[Any] | None:
    """A session's `providers`, or None for a plugin, which is added to its `options` instead.

    ONNX Runtime adds the CPU by itself, for the nodes that the provider lacks.
    """
    if provider == "webgpu":
        options.add_provider_for_devices([_webgpu_device()], {})
        return None
    if provider != "cuda":
        return [CPU_PROVIDER]
    _preload_cuda()
    settings = {"use_tf32": f"{tf32:d}"}
    if not timed:
        # By default cuDNN times every algorithm for each new shape, and each probe has new shapes.
        settings["cudnn_conv_algo_search"] = "HEURISTIC"
    if captured:
        settings["enable_cuda_graph"] = "1"
    return [("CUDAExecutionProvider", settings)]


def is_device_fault(message: str) -> bool:
    return _DEVICE_FAULT.search(message) is not None


def device_name(provider: str) -> str:
    if provider == "cuda":
        return _cuda_device_name()
    if provider == "cpu":
        return f"{platform.machine()} CPU"
    hardware = _webgpu_device().device
    if hardware.type != onnxruntime().OrtHardwareDeviceType.GPU:
        return f"a software adapter on the {device_name('cpu')}"
    numbered = f"{hardware.vendor} GPU {hardware.vendor_id:04x}:{hardware.device_id:04x}"
    return str(hardware.metadata.get("Description", numbered)).strip()


def cuda_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _cuda_device_name() -> str:
    driver, device, name = cuda_driver(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver is not None and not driver.cuInit(0):
        driver.cuDeviceGet(ctypes.byref(device), 0)
        driver.cuDeviceGetName(name, len(name), device)
    return name.value.decode(errors="replace") or "CUDA device 0"


@cache
def _preload_cuda() -> None:
    with contextlib.suppress(Exception):
        onnxruntime().preload_dlls()


@cache
def _webgpu_plugin() -> str:
    import onnxruntime_ep_webgpu as plugin

    onnxruntime().register_execution_provider_library("webgpu", plugin.get_library_path())
    return str(plugin.get_ep_name())


def _webgpu_device() -> Any:
    name = _webgpu_plugin()
    for device in onnxruntime().get_ep_devices():
        if device.ep_name == name:
            return device
    raise RuntimeError("WebGPU found no graphics adapter")
