"""Limits on what graphopt reads, set well above real models. docs/files.md lists them."""

from graphopt.base.errors import InputError

GIB = 1 << 30

MAX_FILE_BYTES = 2 * GIB - 1  # protobuf's own limit on one message
MAX_TEXT_BYTES = 256 << 20
MAX_NODES = 1_000_000
MAX_ENTRIES = 3_000_000  # nodes, attributes, weights or annotations, counted before parsing
MAX_NESTING = 24  # subgraphs within subgraphs; protobuf gives up at about 32
MAX_CALL_DEPTH = 64
MAX_RANK = 32
MAX_DENSE_BYTES = 2 * GIB  # all sparse tensors together, once filled in
MAX_SAMPLE_BYTES = 4 * GIB


def enforce(what: str, count: int, limit: int, remedy: str) -> None:
    """Refuse `count` of `what` if that is past the limit."""
    if count > limit:
        raise InputError(f"too many {what}: the limit is {limit:,}; {remedy}")
