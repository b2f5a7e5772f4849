"""The runs that `graphopt demo` makes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphopt.api import optimize
from graphopt.demo.network import build_network, sample_images
from graphopt.demo.plugin import HALF_RIGHT
from graphopt.files.atomic import write_atomically
from graphopt.report.data import Report
from graphopt.report.files import write_reports

MODEL_NAME = "demo.onnx"


@dataclass(frozen=True)
class Stop:
    """One run. `name` is that of its files."""

    name: str
    title: str
    options: dict[str, Any]


def tour(folder: Path, provider: str) -> Iterator[tuple[Stop, Report]]:
    """Optimize the network in several ways, and leave each result and its report in `folder`."""
    source = folder / MODEL_NAME
    write_atomically(source, build_network().SerializeToString())
    for stop in _stops():
        reproducers = folder / "reproducers"
        result = optimize(source, provider=provider, reproducers=reproducers, **stop.options)
        result.save(folder / f"{stop.name}.onnx")
        write_reports(result.report, MODEL_NAME, [folder / f"{stop.name}.html"])
        yield stop, result.report


def _stops() -> list[Stop]:
    quantized = {"int8": "static", "calibration": sample_images(8)}
    half = {"float16": True, "min_sqnr": 40, "calibration": sample_images(8)}
    pixels = {"take_pixels": "bgr", "image_mean": [0.5], "image_std": [0.25]}
    half_right = {"passes": [HALF_RIGHT.name], "plugins": [HALF_RIGHT]}
    return [
        Stop("portable", "--opset 23", {"opset": 23}),
        Stop("ort-cpu", "--target ort-cpu", {"target": "ort-cpu"}),
        Stop("ort-cuda", "--target ort-cuda", {"target": "ort-cuda"}),
        Stop("int8", "--int8 static, calibrated on 8 images", quantized),
        Stop("float16", "--float16 --min-sqnr 40", half),
        Stop("pixels", "--take-pixels bgr: bytes in, as a camera gives them", pixels),
        Stop("plugin", "only a plugin whose edits are half right", half_right),
    ]
