"""The `preprocessor_config.json` of an image processor of the `transformers` library.

Each key is applied, known to leave the pixels alone, or refused by name.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.base.errors import InputError
from graphopt.files.text import decode_text

_BILINEAR = 2
_APPLIED = frozenset(
    """crop_pct crop_size do_center_crop do_flip_channel_order do_flip_channels do_normalize
    do_rescale do_resize image_mean image_std include_top max_size offset resample rescale_factor
    rescale_offset size""".split()
)
# Names, and what is done to labels, text or audio. Pictures are always made RGB.
_WITHOUT_EFFECT = frozenset(
    """apply_ocr auto_map class_info class_info_file data_format default_to_square device
    do_convert_annotations do_convert_rgb do_reduce_labels feature_extractor_type format
    ignore_index image_processor_type image_seq_length metadata num_labels num_text ocr_lang
    processor_class reduce_labels repo_path return_tensors tesseract_config
    transformers_version""".split()
)
# They change which pixels there are, and not their values. That matters only to picture files.
_OF_GEOMETRY = frozenset(
    """do_align_long_axis do_crop_margin do_pad do_thumbnail ensure_multiple_of keep_aspect_ratio
    pad_size size_divisibility size_divisor""".split()
)


@dataclass(frozen=True)
class Geometry:
    """How a picture is brought to the size of an input.

    size: the height and width, where the model leaves them open.
    share: how much of the shorter side the central crop keeps. None stretches the whole picture.
    longest_side: with this, the picture keeps its proportions, and `size` is its shorter side.
    unapplied: the keys that ask for something else.
    """

    size: tuple[int, int] | None = None
    share: float | None = 1.0
    longest_side: int | None = None
    resample: int = _BILINEAR
    unapplied: Sequence[str] = ()


@dataclass(frozen=True)
class ImageConfig:
    """A pixel becomes (pixel / 255 - mean) / std, both given for red, green and blue."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    is_bgr: bool = False
    geometry: Geometry = Geometry()


def read_image_config(path: Path) -> ImageConfig:
    try:
        config = json.loads(decode_text(path.read_bytes()))
        asked = [key for key, setting in config.items() if setting and not key.startswith("_")]
        found = _normalization(config)
        found = replace(found, geometry=_geometry(config, asked))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (InputError, ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is not an image processor's configuration ({cause}); give a "
            "preprocessor_config.json, or --image-mean and --image-std"
        ) from error
    if unknown := [key for key in asked if key not in _APPLIED | _WITHOUT_EFFECT | _OF_GEOMETRY]:
        raise InputError(
            f"graphopt cannot apply {', '.join(unknown)} of {path}; remove what does not change "
            "the pixels from a copy of the file, or give --image-mean and --image-std instead"
        )
    return found


def _normalization(config: dict[str, Any]) -> ImageConfig:
    """Each step is (x - shift) / divisor, and so are all of them together."""
    is_bgr = bool(config.get("do_flip_channel_order") or config.get("do_flip_channels"))
    steps: list[tuple[Any, Any]] = [(0, 1 / 255)]
    if config.get("do_rescale", True):
        steps.append((0, 1 / config.get("rescale_factor", 1 / 255)))
        steps += [(1, 1)] * bool(config.get("rescale_offset") or config.get("offset"))
    # The processors that flip channels have no key for normalizing, and do not do it.
    if config.get("do_normalize", "image_mean" in config or not is_bgr):
        steps.append((config["image_mean"], config["image_std"]))
    if config.get("include_top"):
        steps.append((0, config["image_std"]))
    mean, std = np.zeros(1), np.ones(1)
    for shift, divisor in steps:
        mean, std = mean + std * np.ravel(shift), std * np.ravel(divisor)
    return ImageConfig(mean.tolist(), std.tolist(), is_bgr)


def _geometry(config: dict[str, Any], asked: Sequence[str]) -> Geometry:
    size = config.get("size") if config.get("do_resize", True) else None
    edges = size if isinstance(size, dict) else {}
    longest = size and (edges.get("longest_edge") or config.get("max_size"))
    crop = config.get("crop_size") if config.get("do_center_crop", True) else None
    # Beside a longest side, padding only evens out a batch.
    unapplied = [k for k in asked if k in _OF_GEOMETRY and not (longest and k == "do_pad")]
    resample = config.get("resample", _BILINEAR)
    found = Geometry(resample=resample if resample in range(6) else _BILINEAR, unapplied=unapplied)
    if size is None:
        return replace(found, size=_sides(crop)) if crop else found
    if crop:
        return replace(
            found, size=_sides(crop), share=min(min(_sides(crop)) / min(_sides(size)), 1)
        )
    is_cropped = config.get("crop_pct") or "shortest_edge" in edges
    share = float(config.get("crop_pct") or 1) if is_cropped else None
    return replace(found, size=_sides(size), share=share, longest_side=longest and int(longest))


def _sides(size: Any) -> tuple[int, int]:
    if not isinstance(size, dict):
        return int(size), int(size)
    if "shortest_edge" in size:
        return _sides(size["shortest_edge"])
    return int(size["height"]), int(size["width"])
