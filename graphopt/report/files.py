"""Reports as files, in the form that each name's ending asks for."""

from collections.abc import Callable, Sequence
from pathlib import Path

from graphopt.base.errors import InputError
from graphopt.base.options import StrPath
from graphopt.files.atomic import check_writable, write_atomically
from graphopt.files.external import Origin
from graphopt.files.model_folder import check_folder_destination, is_folder
from graphopt.files.save import check_destination
from graphopt.report.data import Report
from graphopt.report.html import to_html
from graphopt.report.markdown import to_markdown

_FORMS: dict[str, Callable[[Report, str], str]] = {
    ".json": lambda report, _: report.to_json(),
    ".md": to_markdown,
    ".html": to_html,
}


def check_destinations(
    model: Path, output: Path, reports: Sequence[Path], reproducers: StrPath
) -> None:
    """Fail now, rather than after the work, if the result or a report cannot be written."""
    if is_folder(model):
        check_folder_destination(model, output, [*reports, Path(reproducers)])
    else:
        check_destination(Origin(), output)
    for path in reports:
        if path.suffix.lower() not in _FORMS:
            raise InputError(f"cannot write the report {path}; end it with .json, .md or .html")
        if path.resolve() in (model.resolve(), output.resolve()):
            raise InputError(f"the report would overwrite the model {path}; give it another name")
        check_writable(path)


def write_reports(report: Report, title: str, paths: Sequence[Path]) -> None:
    for path in paths:
        write_atomically(path, _FORMS[path.suffix.lower()](report, title))
