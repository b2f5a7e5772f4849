"""The built-in passes, registered like those of any other plugin."""

from graphopt import Definition, Pass, Target, hookimpl

from .algebra import ALGEBRA
from .batch_norm import BATCH_NORM
from .clean_up import CLEAN_UP
from .control_flow import INLINE_BRANCHES, INLINE_FUNCTIONS, UNPACK_SEQUENCES
from .cpu import CPU_PASSES
from .cuda.skip_norm import SKIP_NORM
from .cuda.split_gelu import SPLIT_GELU
from .definitions.cuda import CUDA_DEFINITIONS
from .definitions.standard import STANDARD_DEFINITIONS
from .fold_constants import FOLD_CONSTANTS
from .fuse import FUSIONS
from .int8 import INT8
from .layout import CHANNELS_LAST
from .onnxsim import ONNXSIM
from .shapes import DROP_INDEX_GRIDS, FOLD_SHAPES, SHARE_SIZES
from .targets import TARGETS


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
        INT8,
        ONNXSIM,
    ]


@hookimpl
def graphopt_targets() -> list[Target]:
    return TARGETS


@hookimpl
def graphopt_definitions() -> list[Definition]:
    return [*STANDARD_DEFINITIONS, *CUDA_DEFINITIONS]
