"""The options of one run."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from graphopt.base.errors import InputError

LAYOUTS = ("nchw", "nhwc")

StrPath = str | os.PathLike[str]
Limits = float | Mapping[str, float]
"""One for every output, or one for each glob of output names."""
Metric = Callable[[dict[str, Any], dict[str, Any]], float]
"""The error on one sample, from the original's outputs and the result's, by name."""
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
    start_at: Sequence[str] = ()
    dynamic: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    take_pixels: str | None = None
    image_mean: Sequence[float] | None = None
    image_std: Sequence[float] | None = None
    image_config: StrPath | None = None
    layout: str | None = None
    io_layout: str | None = None
    int8: str | None = None
    calibration: Samples | None = None
    int4: bool = False
    float16: bool = False
    io_type: Mapping[str, str] = field(default_factory=dict)
    min_sqnr: Limits | None = None
    max_kl: Limits | None = None
    min_agreement: Limits | None = None
    metric: str | Metric | None = None
    max_metric: float | None = None
    reduce_range: bool = False
    full_range: bool = False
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
        for name in ("passes", "enable", "skip", "outputs", "start_at", "dynamic"):
            if isinstance(names := getattr(self, name), str):
                object.__setattr__(self, name, [part.strip() for part in names.split(",") if part])
        for name in ("keep", "plugins"):
            if isinstance(single := getattr(self, name), str | os.PathLike):
                object.__setattr__(self, name, [single])
        for name in ("layout", "io_layout"):
            if (layout := getattr(self, name)) is not None:
                object.__setattr__(self, name, layout_named(layout, name.replace("_", "-")))
        for name in ("inputs", "calibration"):
            if isinstance(
                samples := getattr(self, name), Iterator
            ):  # They are read more than once.
                object.__setattr__(self, name, list(samples))
        self._check_precision()

    def _check_precision(self) -> None:
        for limit in by_glob(self.min_sqnr).values():
            if not (isinstance(limit, Real) and math.isfinite(limit)):
                raise InputError(f"--min-sqnr {limit} is no budget; give decibels, such as 20")
        for limit in by_glob(self.max_kl).values():
            if not (isinstance(limit, Real) and 0 < float(limit) < math.inf):
                raise InputError(f"--max-kl {limit} is no budget; give nats above 0, such as 0.05")
        for limit in by_glob(self.min_agreement).values():
            if not (isinstance(limit, Real) and 0 <= float(limit) <= 1):
                raise InputError(f"--min-agreement {limit} is no budget; give 0 to 1, such as 0.99")
        if (self.metric is None) != (self.max_metric is None):
            raise InputError("--metric and --max-metric need each other; give both")
        if self.max_metric is not None and not 0 <= self.max_metric < math.inf:
            raise InputError(f"--max-metric {self.max_metric} is no budget; give 0 or more")
        if self.int4 and self.int8:
            raise InputError("--int4 gives sensitive weights 8 bits by itself; leave out --int8")
        if self.calibration is not None and not self.is_lossy:
            raise InputError("--calibration does nothing by itself; add --int8 auto")
        if (self.reduce_range or self.full_range) and self.int8 is None:
            flag = "--reduce-range" if self.reduce_range else "--full-range"
            raise InputError(f"{flag} does nothing by itself; add --int8 auto")
        if self.reduce_range and self.full_range:
            raise InputError("--full-range and --reduce-range contradict each other; leave out one")

    @property
    def is_lossy(self) -> bool:
        """Whether an accuracy budget is in force, so that lossy rewrites may land."""
        terms = (self.int8, self.min_sqnr, self.max_kl, self.min_agreement, self.metric)
        return self.int4 or self.float16 or any(term is not None for term in terms)

    @property
    def has_samples(self) -> bool:
        """Whether the user gave real inputs."""
        return self.calibration is not None or self.inputs is not None

    def chosen(self) -> dict[str, Any]:
        """Those that differ from their defaults, as JSON can hold them."""
        defaults = vars(Options()) | {"reproducers": self.reproducers}
        found = {}
        for name, setting in vars(self).items():
            is_data = name in ("inputs", "calibration") and not isinstance(
                setting, str | os.PathLike
            )
            plain = "given in memory" if is_data and setting is not None else _plain(setting)
            if plain != _plain(defaults[name]):
                found[name] = plain
        return found


def _plain(setting: Any) -> Any:
    if setting is None or type(setting) in (str, bool, int, float):
        return setting
    if isinstance(setting, Mapping):
        return {str(key): _plain(each) for key, each in setting.items()}
    if isinstance(setting, os.PathLike):
        return os.fspath(setting)
    if hasattr(setting, "tolist"):
        return setting.tolist()
    if isinstance(setting, list | tuple):
        return list(map(_plain, setting))
    return str(getattr(setting, "name", getattr(setting, "__name__", type(setting).__name__)))


def by_glob(limits: Limits | None) -> dict[str, float]:
    if limits is None:
        return {}
    return dict(limits) if isinstance(limits, Mapping) else {"*": limits}


def layout_named(name: str, flag: str) -> str:
    if (layout := str(name).lower()) not in LAYOUTS:
        raise InputError(f"--{flag} {name} is not a layout; choose nhwc or nchw")
    return layout
