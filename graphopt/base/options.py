"""The options of one run."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphopt.base.errors import InputError

LAYOUTS = ("nchw", "nhwc")

StrPath = str | os.PathLike[str]
Samples = StrPath | Mapping[str, Any] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `optimize`. Each is the command-line flag of the same name."""

    target: str = "portable"
    opset: int | None = None
    passes: Sequence[str] | None = None
    enable: Sequence[str] = ()
    skip: Sequence[str] = ()
    keep: Sequence[str] = ()
    dim: Mapping[str, int] = field(default_factory=dict)
    shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    layout: str | None = None
    io_layout: str | None = None
    int8: str | None = None
    calibration: Samples | None = None
    min_sqnr: float | None = None
    reduce_range: bool = False
    inputs: Samples | None = None
    provider: str = "auto"
    seed: int = 0
    strict: bool = False
    allow_unchecked: bool = False
    plugins: Sequence[object] = ()
    custom_ops: Sequence[StrPath] = ()
    pass_options: Mapping[str, Any] = field(default_factory=dict)
    fold_limit: int | None = None
    tune: bool = False
    threads: int = 1
    reproducers: StrPath | None = None

    def __post_init__(self) -> None:
        for name in ("passes", "enable", "skip", "outputs"):
            if isinstance(names := getattr(self, name), str):
                object.__setattr__(self, name, [part.strip() for part in names.split(",") if part])
        for name in ("keep", "plugins"):
            if isinstance(single := getattr(self, name), str | os.PathLike):
                object.__setattr__(self, name, [single])
        for name in ("layout", "io_layout"):
            if (layout := getattr(self, name)) is not None:
                object.__setattr__(self, name, layout_named(layout, name.replace("_", "-")))
        require_budget(self.min_sqnr)
        if self.calibration is not None and not self.is_lossy:
            raise InputError("--calibration does nothing by itself; add --int8 auto")
        if self.reduce_range and self.int8 is None:
            raise InputError("--reduce-range does nothing by itself; add --int8 auto")

    @property
    def is_lossy(self) -> bool:
        """Whether an accuracy budget is in force, so that lossy rewrites may land."""
        return self.int8 is not None or self.min_sqnr is not None


def require_budget(min_sqnr: float | None) -> None:
    if min_sqnr is not None and not math.isfinite(min_sqnr):
        raise InputError(f"--min-sqnr {min_sqnr} is no budget; give decibels, such as 20")


def layout_named(name: str, flag: str) -> str:
    if (layout := str(name).lower()) not in LAYOUTS:
        raise InputError(f"--{flag} {name} is not a layout; choose nhwc or nchw")
    return layout
