"""TensorRT for RTX. It builds an engine for a named GPU without one, and cannot run it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorrt_rtx_libs  # noqa: F401  # It loads the libraries that the bindings need.

# isort: split
import tensorrt_rtx_bindings as trt


class _Errors(trt.ILogger):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if severity.value <= trt.ILogger.ERROR.value:
            self.messages.append(message)


# TensorRT keeps the first logger that it is given.
_ERRORS = _Errors()


def version() -> str:
    return f"for RTX {trt.__version__}"


def load(path: str, settings: Any) -> Callable[[dict[str, Any]], None]:
    _ERRORS.messages.clear()
    builder = trt.Builder(_ERRORS)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, _ERRORS)
    if not parser.parse_from_file(path):
        raise RuntimeError(parser.get_error(0).desc() if parser.num_errors else _first_error())

    def build(feeds: dict[str, Any], _owner_of_the_weights: object = parser) -> None:
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            array = feeds[tensor.name]
            if tensor.is_shape_tensor:
                profile.set_shape_input(tensor.name, *[array.ravel().tolist()] * 3)
            else:
                profile.set_shape(tensor.name, *[array.shape] * 3)
        config.add_optimization_profile(profile)
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM89, 0)
        if builder.build_serialized_network(network, config) is None:
            raise RuntimeError(_first_error())

    return build


def _first_error() -> str:
    return next(iter(_ERRORS.messages), "it gives no reason")
