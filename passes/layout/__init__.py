"""Channels last (NHWC), for targets that have kernels for it."""

from graphopt import Pass, Phase

from .convert import channels_last

CHANNELS_LAST = Pass(
    "channels-last",
    [channels_last],
    description="Run Conv, GroupNorm and what lies between them with the channels last",
    phase=Phase.LAYOUT,
)
