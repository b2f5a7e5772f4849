"""Something that loads models, and the interpreter under which the user has it."""

import os
import sys
from dataclasses import KW_ONLY, dataclass

from graphopt.base.options import StrPath


@dataclass(frozen=True)
class Runtime:
    """Plugins supply runtimes through `graphopt_runtimes`.

    driver: a Python file that imports only NumPy and the runtime, and defines `version()` and
        `load(path, settings)`. That gives a function from inputs by name to a list of outputs.
    install: the command that installs the runtime.
    runs: False if that function only builds the model for such inputs, and gives nothing.
    """

    name: str
    driver: StrPath
    description: str = ""
    _: KW_ONLY
    install: str = ""
    runs: bool = True


@dataclass(frozen=True)
class Installation:
    """A runtime under the interpreter `python`. One that `is_optional` may be missing."""

    runtime: Runtime
    python: str = ""
    is_optional: bool = False

    @property
    def interpreter(self) -> str:
        return os.path.expanduser(self.python) or sys.executable  # noqa: PTH111

    def __str__(self) -> str:
        """As `--runtime` takes it."""
        return f"{self.runtime.name}={self.python}" if self.python else self.runtime.name
