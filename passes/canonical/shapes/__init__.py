"""Passes that remove shape arithmetic while the model's sizes stay dynamic."""

from graphopt import Pass, Phase

from . import bounds, broadcasts, indexing, no_ops
from .folding import fold_known_sizes
from .sharing import compute_sizes_once

FOLD_SHAPES = Pass(
    "fold-shapes",
    [*bounds.RULES, *no_ops.RULES, *broadcasts.RULES, fold_known_sizes],
    description="Fold known sizes, make Reshape targets constant, drop nodes that keep the shape",
    phase=Phase.CANONICALIZE,
)

DROP_INDEX_GRIDS = Pass(
    "drop-index-grids",
    indexing.RULES,
    description="Turn Gather and ScatterND over computed ranges into views and Concat",
    phase=Phase.CANONICALIZE,
)

SHARE_SIZES = Pass(
    "share-sizes",
    [compute_sizes_once],
    description="Compute each dynamic size once, from the earliest tensor that has it",
    phase=Phase.CANONICALIZE,
)
