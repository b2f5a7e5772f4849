"""Rewrites that make ONNX Runtime's CPU provider faster, even at more nodes."""

from ...fuse.queries import SCALE_QUERIES
from ...generation import CACHE_IN_PLACE
from ...padding import SKIP_PADDING
from .affine import SHIFT_AS_CONV
from .channels import FILL_BLOCKS
from .conv1d import CONV_1D
from .linear import LINEAR_AS_CONV
from .residual_norm import RESIDUAL_NORM
from .selection import HOIST_SELECTION
from .upsampling import UPSAMPLED_CONV
from .winograd import WINOGRAD

CPU_PASSES = [
    CACHE_IN_PLACE,
    HOIST_SELECTION,
    SKIP_PADDING,
    SCALE_QUERIES,
    RESIDUAL_NORM,
    SHIFT_AS_CONV,
    UPSAMPLED_CONV,
    FILL_BLOCKS,
    CONV_1D,
    LINEAR_AS_CONV,
    WINOGRAD,
]
