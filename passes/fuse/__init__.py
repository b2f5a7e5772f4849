"""Decomposed mathematics replaced by the standard operator that means the same."""

from .activations import ACTIVATIONS
from .attention import ATTENTION
from .group_norm import GROUP_NORM
from .layer_norm import LAYER_NORM, RMS_NORM
from .rotary import ROTARY

# A GroupNorm contains a LayerNorm, and Attention absorbs what the rotation leaves of a head split.
FUSIONS = [GROUP_NORM, LAYER_NORM, RMS_NORM, ACTIVATIONS, ROTARY, ATTENTION]
