"""What the edits of ports promise, in NumPy. It shares nothing with the nodes that they add."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.base.options import Options
from graphopt.files.pictures import PictureForm
from graphopt.interface.images import find_images

_IN_FLOAT16 = 1e-2


@dataclass(frozen=True)
class PortMaps:
    """pixels, transposed: the ports of `original` that `--take-pixels` and `--io-layout` took."""

    original: ir.Model
    options: Options
    pixels: Collection[str]
    transposed: Collection[str]

    def former_inputs(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        former = {}
        for value in self.original.graph.inputs:
            name = value.name or ""
            if (item := feeds.get(self._renamed(name))) is None:
                continue
            if name in self.transposed:
                item = np.moveaxis(item, *self._channel_move[::-1])
            if name in self.pixels:
                item = np.moveaxis(self._normalized(item), -1, find_images(self.original)[value])
            if isinstance(item, np.ndarray) and item.dtype.kind == "f" and value.dtype:
                item = item.astype(value.dtype.numpy(), order="C")
            former[name] = item
        return former

    def differing(self, former: Mapping[str, Any], outputs: Mapping[str, Any]) -> str | None:
        """The name of one of `outputs` that is not what the original's `former` ones map to."""
        for old_name, expected in former.items():
            actual = outputs[name := self._renamed(old_name)]
            if not isinstance(expected, np.ndarray):
                continue
            if old_name in self.transposed:
                expected = np.moveaxis(expected, *self._channel_move)
            if expected.shape != actual.shape or not agree(expected, actual):
                return name
        return None

    def _renamed(self, name: str) -> str:
        return self.options.rename.get(name, name)

    @property
    def _channel_move(self) -> tuple[int, int]:
        return (1, -1) if (self.options.io_layout or "").lower() == "nhwc" else (-1, 1)

    def _normalized(self, pixels: Any) -> Any:
        form = PictureForm.of(self.options)
        is_swapped = form.is_bgr != ((self.options.take_pixels or "").lower() == "bgr")
        mean, std = form.by_channel(pixels.shape[-1])
        return ((pixels[..., ::-1] if is_swapped else pixels).astype(np.float32) - mean) * (1 / std)


def agree(expected: Any, actual: Any) -> bool:
    """The same nodes ran on the same numbers. Only a Cast to float16 may be skipped on a CPU."""
    if expected.dtype.kind != "f":
        return bool(np.array_equal(expected, actual))
    with np.errstate(over="ignore"):
        rounded = expected.astype(actual.dtype)
    share = _IN_FLOAT16 if np.float16 in (expected.dtype, actual.dtype) else 0
    largest = np.abs(rounded).max(where=np.isfinite(rounded), initial=0)
    return bool(np.allclose(actual, rounded, 0, share * largest, equal_nan=True))
