"""What a Conv's attributes say."""

from graphopt import Decline, Node, Rewriter


def explicit_pads(rw: Rewriter, conv: Node, spatial_axes: int) -> tuple[int, ...]:
    if rw.attribute(conv, "auto_pad") not in ("NOTSET", "VALID"):
        raise Decline("the padding depends on the size")
    return tuple(rw.attribute(conv, "pads", (0, 0) * spatial_axes))
