"""The int8 forms that a target takes, read from the operators that it may write."""

import enum
from dataclasses import dataclass

from graphopt import InputError, Options, Target

MODES = ("auto", "dynamic", "static", "weights")
PER_AXIS_OPSET = 13
_DYNAMIC_OPSET = 11


class Scheme(enum.Enum):
    """How one layer is quantized."""

    STATIC = "static"
    DYNAMIC = "dynamic"
    WEIGHTS = "weights"


@dataclass(frozen=True)
class Dialect:
    """
    kernels: write ONNX Runtime's integer operators, and not Q/DQ pairs around float ones.
    symmetric: activations are int8 with a zero point of 0, and biases and outputs stay float.
        Weights come by DequantizeLinear even where the arithmetic is float. Elsewhere those come by
        Cast and Mul, which runtimes fold as they load; a DequantizeLinear would run every time.
    """

    kernels: bool
    symmetric: bool

    @classmethod
    def of(cls, target: Target) -> "Dialect":
        return cls(
            kernels=target.writes("com.microsoft::DynamicQuantizeMatMul"),
            symmetric=not target.writes("DynamicQuantizeLinear"),
        )


def least_opset(options: Options, target: Target) -> int | None:
    """The opset that `--int8` needs, or an error if the target or the data cannot serve it."""
    mode, dialect = options.int8, Dialect.of(target)
    if mode is None:
        return None
    if mode not in MODES:
        raise InputError(f"--int8 takes {', '.join(MODES)}, not {mode!r}")
    if mode != "weights" and not target.writes("QuantizeLinear"):
        raise InputError(
            f"{target.avoids['QuantizeLinear']}; use --int8 weights for a smaller file, "
            "or --target tensorrt for int8 arithmetic on a GPU"
        )
    if mode == "dynamic" and dialect.symmetric:
        raise InputError(
            f"{target.avoids['DynamicQuantizeLinear']}; use --int8 static with --calibration"
        )
    if not options.has_samples and (mode == "static" or (mode == "auto" and dialect.symmetric)):
        raise InputError(
            f"--int8 {mode} for {target.name} takes its ranges from real inputs; "
            "pass --calibration PATH, or use --int8 weights"
            + ("" if dialect.symmetric else " or --int8 dynamic")
        )
    writes_pairs = not dialect.kernels and options.has_samples and mode in ("auto", "static")
    return PER_AXIS_OPSET if dialect.symmetric or writes_pairs else _DYNAMIC_OPSET
