"""The built-in passes, registered like those of any other plugin."""

from graphopt import Pass, Target, hookimpl

from .batch_norm import BATCH_NORM
from .clean_up import CLEAN_UP
from .fold_constants import FOLD_CONSTANTS
from .targets import TARGETS


@hookimpl
def graphopt_passes() -> list[Pass]:
    """Within a phase, passes run in this order."""
    return [
        CLEAN_UP,
        FOLD_CONSTANTS,
        BATCH_NORM,
    ]


@hookimpl
def graphopt_targets() -> list[Target]:
    return TARGETS
