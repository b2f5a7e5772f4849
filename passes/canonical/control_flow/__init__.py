"""Passes that turn control flow, sequences and local functions into plain nodes."""

from graphopt import Pass, Phase

from .branches import inline_known_branch, inline_only_working_branch
from .functions import inline_calls
from .ranges import scalar_range_operands
from .sequences import index_split, unpack_sequences

INLINE_BRANCHES = Pass(
    "inline-branches",
    [scalar_range_operands, inline_known_branch, inline_only_working_branch],
    description="Inline an If whose condition is known, or whose other branch can only fail",
    phase=Phase.CANONICALIZE,
)

UNPACK_SEQUENCES = Pass(
    "unpack-sequences",
    [unpack_sequences, index_split],
    description="Turn sequences of known length into plain tensors",
    phase=Phase.CANONICALIZE,
)

INLINE_FUNCTIONS = Pass(
    "inline-functions",
    [inline_calls],
    description="Replace calls of the model's local functions with their bodies",
    phase=Phase.CANONICALIZE,
)
