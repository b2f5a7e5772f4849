"""Picture files as a model's input."""

import json
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.options import Options
from graphopt.base.types import Array
from graphopt.files.ports import describe, is_fixed, required_inputs
from graphopt.files.text import decode_text

PICTURE_FORM = "graphopt.picture_form"
"""Key in an input's `meta`: its `PictureForm`."""

SUFFIXES = (
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB"}
_LONGEST_FREE_SIDE, _FREE_SIDE_STEP = 640, 32
_BILINEAR = 2


@dataclass(frozen=True)
class PictureForm:
    """How a picture becomes numbers: (pixel / 255 - mean) / std.

    size: the height and width, where the model leaves them open.
    share: how much of the shorter side the central crop keeps. None stretches the whole picture.
    """

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    size: tuple[int, int] | None = None
    share: float | None = 1.0
    resample: int = _BILINEAR
    is_bgr: bool = False

    @staticmethod
    def of(options: Options) -> "PictureForm":
        form = _configured(Path(options.image_config)) if options.image_config else PictureForm()
        mean = _numbers(
            "--image-mean", form.mean if options.image_mean is None else options.image_mean
        )
        std = _numbers("--image-std", form.std if options.image_std is None else options.image_std)
        if min(std) <= 0:
            raise InputError("--image-std must be above 0; give numbers such as 0.229,0.224,0.225")
        if options.image_mean is not None and max(map(abs, mean)) > 1:
            raise InputError("--image-mean is on a scale of 0 to 1; divide it, and the std, by 255")
        return replace(form, mean=mean, std=std)

    def by_channel(self, count: int) -> tuple[Array, Array]:
        """The mean and the std, on the pixels' own scale."""
        if max(len(self.mean), len(self.std)) > count and len({*self.mean}) + len({*self.std}) > 2:
            raise InputError("the model takes grey pictures; give one mean and one std")
        mean, std = (np.resize(np.multiply(each, 255), count) for each in (self.mean, self.std))
        return mean.astype(np.float32), std.astype(np.float32)


def _numbers(flag: str, given: Any) -> tuple[float, ...]:
    try:
        parts = given.strip("[]() ").replace(",", " ").split() if isinstance(given, str) else given
        numbers = tuple(map(float, np.ravel(parts)))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise InputError(f"cannot read {flag} {given}; give one number or three, as in 0.5,0.5,0.5")
    return numbers


def _configured(path: Path) -> PictureForm:
    """The settings of an image processor of the `transformers` library."""
    try:
        config = json.loads(decode_text(path.read_bytes()))
        scale = (
            config.get("rescale_factor", 1 / 255) * 255 if config.get("do_rescale", True) else 255
        )
        mean, std = (0.0, 1.0)
        if config.get("do_normalize", True):
            mean, std = config["image_mean"], config["image_std"]
        size, share = _geometry(config)
        resample = config.get("resample", _BILINEAR)
        means, stds = (np.ravel(np.divide(each, scale)).tolist() for each in (mean, std))
        return PictureForm(
            means, stds, size, share, resample if resample in range(6) else _BILINEAR
        )
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (InputError, ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is not an image processor's configuration ({cause}); give a "
            "preprocessor_config.json, or --image-mean and --image-std"
        ) from error


def _geometry(config: dict[str, Any]) -> tuple[tuple[int, int] | None, float | None]:
    def sides(size: Any) -> tuple[int, int]:
        if not isinstance(size, dict):
            return int(size), int(size)
        if "shortest_edge" in size:
            return sides(size["shortest_edge"])
        return int(size["height"]), int(size["width"])

    if (size := config.get("size")) is None:
        return None, 1.0
    if config.get("crop_size") and config.get("do_center_crop", True):
        return sides(config["crop_size"]), min(
            min(sides(config["crop_size"])) / min(sides(size)), 1
        )
    keeps_shape = config.get("crop_pct") or (isinstance(size, dict) and "shortest_edge" in size)
    return sides(size), float(config.get("crop_pct") or 1) if keeps_shape else None


def is_picture(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def read_picture(path: Path, model: ir.Model) -> Array:
    inputs = required_inputs(model)
    if len(inputs) != 1 or len(inputs[0].shape or ()) not in (3, 4) or inputs[0].dtype is None:
        shown = ", ".join(f"{value.name} {describe(value)}" for value in inputs)
        raise InputError(f"a picture cannot feed the inputs {shown}; save the samples as .npz")
    [value] = inputs
    form: PictureForm = value.meta.get(PICTURE_FORM) or PictureForm()
    sizes = [dim if isinstance(dim, int) and is_fixed(dim) else None for dim in value.shape or ()]
    is_last = sizes[-3] not in _MODES and sizes[-1] in _MODES
    height, width, channels = sizes[-3:] if is_last else (*sizes[-2:], sizes[-3])
    if (channels := channels or 3) not in _MODES:
        raise InputError(f"a picture cannot feed {describe(value)}; save the samples as .npz")
    pixels = _pixels(_opened(path).convert(_MODES[channels]), height, width, form)
    pixels = pixels[..., ::-1] if form.is_bgr else pixels
    if value.dtype and value.dtype.is_floating_point():
        mean, std = form.by_channel(channels)
        pixels = (pixels - mean) / std
    pixels = pixels if is_last else pixels.transpose(2, 0, 1)
    return np.stack([pixels] * (sizes[0] or 1)) if len(sizes) == 4 else pixels


def _opened(path: Path) -> Any:
    """Upright, and with 8 bits to a channel."""
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as file:
                picture = ImageOps.exif_transpose(file) or file.copy()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        limit = f"{Image.MAX_IMAGE_PIXELS:,} pixels"
        raise InputError(f"the picture has more than {limit}; scale it down") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"the picture is damaged ({error}); replace or remove it") from error
    if picture.mode[0] in "IF":
        levels = np.asarray(picture, np.float64)
        top = 65535 if picture.mode != "F" else 1 if levels.max() <= 1 else 255
        return Image.fromarray(np.rint(levels * 255 / top).clip(0, 255).astype(np.uint8))
    return picture.convert("RGBA") if picture.mode == "P" else picture


def _pixels(picture: Any, height: int | None, width: int | None, form: PictureForm) -> Array:
    """As [height, width, channel], at the model's size or else near the picture's own."""
    own = picture.height, picture.width
    factor = min(_LONGEST_FREE_SIDE / max(own), 1.0)
    factor = height / own[0] if height else width / own[1] if width else factor
    steps = (max(round(side * factor / _FREE_SIDE_STEP), 1) * _FREE_SIDE_STEP for side in own)
    free = form.size or tuple(steps)
    height, width = height or free[0], width or free[1]
    box = None
    if form.share is not None:
        scale = min(own[0] / height, own[1] / width) * form.share
        top, left = max(own[0] - height * scale, 0) / 2, max(own[1] - width * scale, 0) / 2
        box = left, top, own[1] - left, own[0] - top
    return np.asarray(picture.resize((width, height), form.resample, box)).reshape(
        height, width, -1
    )
