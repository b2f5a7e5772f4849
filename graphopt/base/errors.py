"""The errors that graphopt raises on purpose. Each message names a cause and a remedy."""

from typing import Any


class GraphoptError(Exception):
    """Base class. `exit_code` is what the command line returns for it."""

    exit_code = 1
    report: Any = None
    """The report of the run, if it got that far."""


class CheckError(GraphoptError):
    """Models differ, or a gate or an accuracy budget failed."""

    exit_code = 1


class InputError(GraphoptError):
    """Bad usage, or a file that cannot be used."""

    exit_code = 2


class Inapplicable(InputError):
    """The model is not of the kind that `option` is for. In a folder, another one may be."""

    def __init__(self, message: str, option: str) -> None:
        super().__init__(message)
        self.option = option


class UncheckedError(GraphoptError):
    """A check that was asked for could not run."""

    exit_code = 3
