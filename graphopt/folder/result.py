"""What `optimize` gives for a folder."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from graphopt.base.errors import InputError
from graphopt.base.options import StrPath
from graphopt.files import atomic
from graphopt.files.model_folder import check_folder_destination, contents, replacing_folder
from graphopt.report.data import Report
from graphopt.run.single import Result
from graphopt.run.spread import Speedup


class FolderResult(Result):
    """`models` has the result of each model, by its name in the folder."""

    def __init__(
        self,
        source: Path,
        models: Mapping[str, Result],
        report: Report,
        timers: Mapping[str, Callable[[], Speedup]],
    ) -> None:
        self.models, self.report, self._timers = dict(models), report, timers
        self._source = source.absolute()

    @property
    def model(self) -> NoReturn:
        raise InputError(
            f"this is the result of a folder; take one of its models: {[*self.models]}"
        )

    def save(self, path: StrPath) -> None:
        """Write the models, and a copy of all other files. An earlier folder stays until then."""
        target = Path(path)
        check_folder_destination(self._source, target)
        weights = {file for result in self.models.values() for file in result._origin.data_files}
        with replacing_folder(target) as draft:
            for name, file in contents(self._source).items():
                if name not in self.models and file not in weights:
                    atomic.copy_to_draft(file, draft / name)
            for name, result in self.models.items():
                result._write(draft / name, _data_path(result, draft / name))
            for name, result in self.models.items():
                for side_files in result._side_files:
                    for file_name, text in side_files(draft / name).items():
                        atomic.write_atomically((draft / name).with_name(file_name), text)


def _data_path(result: Result, target: Path) -> Path | None:
    """Loaders that download `model.onnx_data` by its name have to find it again."""
    names = [file.name for file in result._origin.data_files]
    is_own = len(names) == 1 and names[0].startswith(target.name)
    return target.with_name(names[0]) if is_own else None
