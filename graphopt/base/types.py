"""Names for the types that every layer passes around."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Aside(str):
    """A note on which nobody has to act, and which the short summary leaves out."""
