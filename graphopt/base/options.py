"""The options of one run. Flags, keywords and keys of the configuration all follow from these."""

import enum
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, Field, dataclass, field, fields, replace
from numbers import Real
from typing import Any

from graphopt.base import arguments as read
from graphopt.base.errors import InputError

StrPath = str | os.PathLike[str]
Limits = float | Mapping[str, float]
"""One for every output, or one for each glob of output names."""
Channels = Sequence[float] | float | str
"""A number for each channel of a picture, or one for all."""
Metric = Callable[[dict[str, Any], dict[str, Any]], float]
"""The error on one sample, from the original's outputs and the result's, by name."""
Samples = StrPath | Mapping[str, Any] | Iterable[Mapping[str, Any]]


_DEFAULT_SQNR, _LARGEST_BATCH = 20.0, 1024


class Role(enum.Flag):
    """What an option is about, where more than `optimize` has to know."""

    NONE = 0
    CHECKS = enum.auto()
    INTERFACE = enum.auto()
    PICTURES = enum.auto()
    BUDGET = enum.auto()
    FORM = enum.auto()
    """It turns on the lossy pass of its own name."""
    VERIFY = CHECKS | INTERFACE | PICTURES | BUDGET


@dataclass(frozen=True)
class Flag:
    """An option on the command line.

    placeholder: what it takes. A switch has none.
    reader: makes the option of the arguments, which may be repeated. Text in Python or in a
        configuration is read the same way.
    is_path: in a configuration, it starts from that file's folder.
    sqnr: the default budget of a form, in dB. Of several forms, the lowest holds.
    passes: those that it turns on, under any target.
    name: the flag, which by default is the option's name with hyphens.
    kind: the type of the option, from its annotation.
    """

    help: str
    placeholder: str = ""
    role: Role = Role.NONE
    reader: Callable[[Sequence[Any]], Any] | None = None
    _: KW_ONLY
    is_path: bool = False
    sqnr: float = _DEFAULT_SQNR
    passes: Sequence[str] = ()
    name: str = ""
    kind: Any = None

    def parse(self, given: Sequence[Any]) -> Any:
        assert self.reader is not None
        try:
            return self.reader(given)
        except read.Unreadable as error:
            text, form, *_ = *error.args, self.placeholder
            raise InputError(f"cannot read {self.name} {text}; write {form}") from None


def _option(default: Any, *flag: Any, **details: Any) -> Any:
    metadata = {Flag: Flag(*flag, **details)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `optimize`."""

    target: str = _option(
        "portable",
        "portable (default), ort-cpu, ort-cuda, openvino, tensorrt, directml, or a plugin's.",
        "NAME",
    )
    runtimes: Sequence[str] = _option(
        (),
        "Check in this runtime too: onnxruntime, openvino, opencv or tensorrt.",
        "NAME[=PYTHON]",
        Role.CHECKS,
        read.each,
        name="--runtime",
    )
    ort_version: str | None = _option(None, "The oldest ONNX Runtime that must load it.", "X.Y")
    opset: int | None = _option(None, "Raise or lower the model to this opset.", "N", Role.CHECKS)
    passes: Sequence[str] | None = _option(None, "Run only these passes.", "A,B", reader=read.names)
    enable: Sequence[str] = _option((), "Run these passes too.", "A,B", Role.CHECKS, read.names)
    skip: Sequence[str] = _option((), "Leave out these passes.", "A,B", Role.CHECKS, read.names)
    keep: Sequence[str] = _option(
        (), "Leave alone the nodes whose names match.", "NODE_GLOB", reader=read.each
    )
    pass_options: Mapping[str, Any] = _option(
        {}, "Set a pass's option.", "PASS.OPTION=VALUE", reader=read.settings, name="--set"
    )
    dim: Mapping[str, int] = _option(
        {}, "Fix a named size of the inputs.", "NAME=N", Role.INTERFACE, read.dims
    )
    shape: Mapping[str, Sequence[int]] = _option(
        {}, "Fix an input's shape.", "INPUT=1,3,224,224", Role.INTERFACE, read.shapes
    )
    outputs: Sequence[str] = _option(
        (), "Keep only these outputs, or inner values.", "A,B", Role.INTERFACE, read.names
    )
    start_at: Sequence[str] = _option(
        (), "Make these inner values the inputs.", "A,B", Role.INTERFACE, read.names
    )
    dynamic: Sequence[str] = _option(
        (), "Make a size dynamic, as in x:0=batch.", "INPUT:AXIS=NAME", Role.INTERFACE, read.names
    )
    rename: Mapping[str, str] = _option(
        {}, "Rename an input or output.", "OLD=NEW", Role.INTERFACE, read.pairs
    )
    io_type: Mapping[str, str] = _option(
        {}, "Retype inputs and outputs.", "GLOB=float16", Role.INTERFACE, read.pairs
    )
    skip_padding: bool = _option(
        False,
        "Skip padded tokens, and give zeros for them.",
        role=Role.INTERFACE,
        passes=("skip-padding",),
    )
    for_generation: bool = _option(
        False,
        "Give a decoder's last logits, and update its cache in place.",
        role=Role.INTERFACE,
        passes=("merge-parallel", "cache-in-place", "hoist-selection", "fuse-skip-norm"),
    )
    take_pixels: str | None = _option(
        None, "Take uint8 NHWC pictures: rgb or bgr.", "ORDER", Role.INTERFACE
    )
    image_mean: Channels | None = _option(
        None, "The mean of pictures, from 0 to 1.", "R,G,B", Role.PICTURES
    )
    image_std: Channels | None = _option(
        None, "The deviation of pictures, from 0 to 1.", "R,G,B", Role.PICTURES
    )
    image_config: StrPath | None = _option(
        None, "A preprocessor_config.json, for pictures.", "FILE", Role.PICTURES, is_path=True
    )
    io_layout: str | None = _option(
        None, "The layout of image inputs and outputs.", "nhwc|nchw", Role.INTERFACE, read.layout
    )
    layout: str | None = _option(
        None, "The layout inside, for ort-cuda (default: nhwc).", "nhwc|nchw", reader=read.layout
    )
    fold_limit: int | None = _option(
        None, "How much folding may grow the model, as in 1MB.", "SIZE", reader=read.size
    )
    int8: str | None = _option(
        None, "Quantize: auto, dynamic, static or weights.", "MODE", Role.FORM
    )
    int4: bool = _option(False, "Store weights in 4 bits, sensitive ones in 8.", role=Role.FORM)
    float16: bool = _option(
        False, "Convert to float16 what can bear it.", role=Role.FORM, sqnr=35.0
    )
    reduce_range: bool = _option(False, "Use 7-bit weights.")
    full_range: bool = _option(
        False, "Use all int8 levels, which can saturate on x86 without VNNI."
    )
    calibration: Samples | None = _option(
        None, "Real samples for the budget, in the forms of --inputs.", "PATH", is_path=True
    )
    min_sqnr: Limits | None = _option(
        None, "The least SQNR of float outputs.", "[OUTPUT=]DB", Role.BUDGET, read.limits
    )
    max_kl: Limits | None = _option(
        None, "The largest KL divergence of logits.", "[OUTPUT=]NATS", Role.BUDGET, read.limits
    )
    min_agreement: Limits | None = _option(
        None, "The least share of equal labels.", "[OUTPUT=]SHARE", Role.BUDGET, read.limits
    )
    metric: StrPath | Metric | None = _option(
        None, "Your own measure of the error.", "FILE.py:FUNCTION", Role.BUDGET, is_path=True
    )
    max_metric: float | None = _option(None, "The largest mean of --metric.", "ERROR", Role.BUDGET)
    tune: bool = _option(False, "Time the target's optional passes here, and keep the winners.")
    threads: int = _option(1, "The threads that models are timed on (default: 1).", "N")
    inputs: Samples | None = _option(
        None,
        "Real inputs: .npz files, texts, recordings or pictures.",
        "PATH",
        Role.CHECKS,
        is_path=True,
    )
    text_columns: Sequence[str] = _option(
        (), "The text, or the pair, in a .csv or .jsonl.", "A,B", Role.CHECKS, read.names
    )
    batch_size: int | None = _option(
        None, "How many texts or recordings make one sample.", "N", Role.CHECKS
    )
    provider: str = _option(
        "auto", "Where checks run: auto (default), cpu, cuda or webgpu.", "NAME", Role.CHECKS
    )
    seed: int = _option(0, "The seed of all probes (default: 0).", "N", Role.CHECKS)
    strict: bool = _option(False, "Fail if anything is rejected or unchecked, or a plugin fails.")
    allow_unchecked: bool = _option(False, "Commit rewrites that could not be checked.")
    plugins: Sequence[object] = _option(
        (), "Load a plugin.", "FILE.py", Role.CHECKS, read.each, is_path=True, name="--plugin"
    )
    custom_ops: Sequence[StrPath] = _option(
        (), "Load an ONNX Runtime operator library.", "LIB", Role.CHECKS, read.each, is_path=True
    )
    reproducers: StrPath | None = _option(
        None, "Where rejections leave files (default: OUT.reproducers).", "DIR", is_path=True
    )

    def __post_init__(self) -> None:
        for name, flag in FLAGS.items():
            setting = getattr(self, name)
            if flag.reader and isinstance(setting, str | os.PathLike):
                object.__setattr__(self, name, flag.parse([setting]))
            elif isinstance(setting, Iterator):  # It is read more than once.
                object.__setattr__(self, name, list(setting))
        if self.seed < 0:
            raise InputError(f"--seed {self.seed} is no seed; give 0 or more")
        if self.batch_size is not None and not 0 < self.batch_size <= _LARGEST_BATCH:
            raise InputError(
                f"--batch-size {self.batch_size} is no size; give 1 to {_LARGEST_BATCH}"
            )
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

    def given(self, role: Role) -> list[str]:
        """The options with that role that are in use."""
        return [name for name in options_for(role) if is_set(getattr(self, name))]

    @property
    def is_lossy(self) -> bool:
        """Whether an accuracy budget is in force, so that lossy rewrites may land."""
        return bool(self.given(Role.FORM | Role.BUDGET))

    @property
    def default_sqnr(self) -> float:
        return min((FLAGS[name].sqnr for name in self.given(Role.FORM)), default=_DEFAULT_SQNR)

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


def _flag(option: Field[Any]) -> Flag:
    flag: Flag = option.metadata[Flag]
    name = flag.name or f"--{option.name.replace('_', '-')}"
    return replace(flag, kind=option.type, name=name)


FLAGS = {option.name: _flag(option) for option in fields(Options)}
BENCH_OPTIONS = (
    "inputs text_columns batch_size dim shape provider threads runtimes plugins custom_ops".split()
)


def options_for(role: Role) -> list[str]:
    return [name for name, flag in FLAGS.items() if flag.role & role]


def is_set(setting: Any) -> bool:
    """A limit of 0 is one too."""
    return setting is not False and _plain(setting) not in (None, [], {})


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
