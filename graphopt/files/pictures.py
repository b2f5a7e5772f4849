"""Picture files as a model's input."""

import math
import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.options import Options
from graphopt.base.types import Array
from graphopt.files import hub
from graphopt.files.feeds import Feeds, fit_feeds
from graphopt.files.image_config import Geometry, ImageConfig, read_image_config
from graphopt.files.ports import describe, is_fixed, required_inputs
from graphopt.files.raw import ports_of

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


@dataclass(frozen=True)
class PictureForm(ImageConfig):
    """How a picture becomes the numbers of an input.

    config: the file of a processor that does that, as far as its results fit the model.
    is_stated: an option gave the form. If not, the model's folder may.
    """

    config: Path | None = None
    is_stated: bool = False

    @staticmethod
    def of(options: Options) -> "PictureForm":
        path = Path(options.image_config) if options.image_config else None
        is_adjusted = options.image_mean is not None or options.image_std is not None
        config = path if path and not is_adjusted and _has_processor(path) else None
        if config and not options.take_pixels:
            return PictureForm(config=config, is_stated=True)
        form = read_image_config(path) if path else ImageConfig()
        mean = _numbers(
            "--image-mean", form.mean if options.image_mean is None else options.image_mean
        )
        std = _numbers("--image-std", form.std if options.image_std is None else options.image_std)
        if min(std) <= 0:
            raise InputError("--image-std must be above 0; give numbers such as 0.229,0.224,0.225")
        if options.image_mean is not None and max(map(abs, mean)) > 1:
            raise InputError("--image-mean is on a scale of 0 to 1; divide it, and the std, by 255")
        is_stated = bool(path or is_adjusted or options.take_pixels)
        return PictureForm(mean, std, form.is_bgr, form.geometry, config, is_stated)

    def by_channel(self, count: int) -> tuple[Array, Array]:
        """The mean and the std, on the pixels' own scale and in the input's order."""
        if max(len(self.mean), len(self.std)) > count and len({*self.mean}) + len({*self.std}) > 2:
            raise InputError("the model takes grey pictures; give one mean and one std")
        mean, std = (np.resize(np.multiply(each, 255), count) for each in (self.mean, self.std))
        order = slice(None, None, -1 if self.is_bgr else 1)
        return mean[order].astype(np.float32), std[order].astype(np.float32)


def _numbers(flag: str, given: Any) -> tuple[float, ...]:
    try:
        parts = given.strip("[]() ").replace(",", " ").split() if isinstance(given, str) else given
        numbers = tuple(map(float, np.ravel(parts)))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise InputError(f"cannot read {flag} {given}; give one number or three, as in 0.5,0.5,0.5")
    return numbers


def is_picture(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def _has_processor(config: Path) -> bool:
    """Whether the file names a class of `transformers`, and that is installed."""
    with suppress(OSError):
        is_named = re.search(rb'"(image_processor|feature_extractor)_type"', config.read_bytes())
        return bool(is_named) and hub.has_transformers()
    return False


def read_picture(path: Path, model: ir.Model) -> Array | Feeds:
    forms = (value.meta.get(PICTURE_FORM) for value in required_inputs(model))
    form: PictureForm = next(filter(None, forms), PictureForm())
    if not form.is_stated and (own := hub.beside(model, hub.PREPROCESSOR[0])):
        form = PictureForm.of(Options(image_config=own))
    if form.config is None:
        return _converted(path, model, form)
    picture = _opened(path).convert("RGB")
    try:
        processor = hub.processor("AutoImageProcessor", form.config)
        with hub.processing(form.config):
            found = processor(picture, return_tensors="np")
        return _fitted(found, model)
    except InputError:  # As where the model has other sizes, or the class needs torch.
        stated = read_image_config(form.config)
        is_float = all(x.dtype and x.dtype.is_floating_point() for x in required_inputs(model))
        return _converted(path, model, PictureForm(**vars(stated)) if is_float else form)


def _fitted(found: Mapping[str, Any], model: ir.Model) -> Feeds:
    """A lone input takes the pixels, whatever its name. A fixed batch is filled with copies."""
    ports = ports_of(model)
    size = max(next(iter(port.shape), 1) or 1 for port in ports.values())
    named: Any = dict.fromkeys(ports, found.get("pixel_values")) if len(ports) == 1 else found
    given = {name: np.repeat(named[name], size, 0) for name in ports if named.get(name) is not None}
    fit_feeds(given, model)
    return given


def _converted(path: Path, model: ir.Model, form: PictureForm) -> Array:
    inputs = required_inputs(model)
    if len(inputs) != 1 or len(inputs[0].shape or ()) not in (3, 4) or inputs[0].dtype is None:
        shown = ", ".join(f"{value.name} {describe(value)}" for value in inputs)
        raise InputError(f"a picture cannot feed the inputs {shown}; save the samples as .npz")
    [value] = inputs
    sizes = [dim if isinstance(dim, int) and is_fixed(dim) else None for dim in value.shape or ()]
    is_last = sizes[-3] not in _MODES and sizes[-1] in _MODES
    height, width, channels = sizes[-3:] if is_last else (*sizes[-2:], sizes[-3])
    if (channels := channels or 3) not in _MODES:
        raise InputError(f"a picture cannot feed {describe(value)}; save the samples as .npz")
    if keys := ", ".join(form.geometry.unapplied):
        raise InputError(
            f"graphopt cannot apply {keys} of the image processor's configuration to a picture; "
            "install graphopt[huggingface], or save the processor's results as .npz"
        )
    pixels = _pixels(_opened(path).convert(_MODES[channels]), height, width, form.geometry)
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


def _pixels(picture: Any, height: int | None, width: int | None, form: Geometry) -> Array:
    """As [height, width, channel], at the model's size or else near the picture's own."""
    own = picture.height, picture.width
    factor = min(_LONGEST_FREE_SIDE / max(own), 1.0)
    factor = height / own[0] if height else width / own[1] if width else factor
    steps = (max(round(side * factor / _FREE_SIDE_STEP), 1) * _FREE_SIDE_STEP for side in own)
    free = form.size or tuple(steps)
    if form.size and form.longest_side:
        factor = min(form.size[0] / min(own), form.longest_side / max(own))
        free = tuple(max(int(side * factor + 1e-6), 1) for side in own)
    height, width = height or free[0], width or free[1]
    box = None
    if form.share is not None:
        scale = min(own[0] / height, own[1] / width) * form.share
        top, left = max(own[0] - height * scale, 0) / 2, max(own[1] - width * scale, 0) / 2
        box = left, top, own[1] - left, own[0] - top
    return np.asarray(picture.resize((width, height), form.resample, box)).reshape(
        height, width, -1
    )
