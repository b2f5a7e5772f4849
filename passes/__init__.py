"""The built-in passes, registered like those of any other plugin."""

from graphopt import Definition, Pass, Runtime, Target, hookimpl

from .canonical.algebra import ALGEBRA
from .canonical.batch_norm import BATCH_NORM
from .canonical.clean_up import CLEAN_UP
from .canonical.control_flow import INLINE_BRANCHES, INLINE_FUNCTIONS, UNPACK_SEQUENCES
from .canonical.fold_constants import FOLD_CONSTANTS
from .canonical.onnxsim import ONNXSIM
from .canonical.shapes import DROP_INDEX_GRIDS, FOLD_SHAPES, SHARE_SIZES
from .fuse import FUSIONS
from .layout import CHANNELS_LAST
from .precision.float16 import FLOAT16
from .precision.int4 import INT4
from .precision.int8 import INT8
from .runtimes import RUNTIMES
from .targets import TARGETS
from .targets.cpu import CPU_PASSES
from .targets.cuda.biases import BIASES, SPLIT_CONV_BIAS
from .targets.cuda.copies import AVOID_COPIES
from .targets.cuda.skip_norm import SKIP_NORM
from .targets.cuda.split_gelu import SPLIT_GELU
from .targets.definitions.cuda import CUDA_DEFINITIONS
from .targets.definitions.standard import STANDARD_DEFINITIONS
from .targets.tensorrt import CAST_BYTES_FIRST


@hookimpl
def graphopt_passes() -> list[Pass]:
    """Within a phase, passes run in this order."""
    return [
        INLINE_FUNCTIONS,
        INLINE_BRANCHES,
        UNPACK_SEQUENCES,
        CLEAN_UP,
        FOLD_SHAPES,
        FOLD_CONSTANTS,
        BATCH_NORM,
        DROP_INDEX_GRIDS,
        SHARE_SIZES,
        *FUSIONS,
        *ALGEBRA,
        *CPU_PASSES,
        CHANNELS_LAST,
        SKIP_NORM,
        SPLIT_GELU,
        BIASES,
        SPLIT_CONV_BIAS,
        AVOID_COPIES,
        CAST_BYTES_FIRST,
        INT8,
        INT4,
        FLOAT16,
        ONNXSIM,
    ]


@hookimpl
def graphopt_targets() -> list[Target]:
    return TARGETS


@hookimpl
def graphopt_runtimes() -> list[Runtime]:
    return RUNTIMES


@hookimpl
def graphopt_definitions() -> list[Definition]:
    return [*STANDARD_DEFINITIONS, *CUDA_DEFINITIONS]
