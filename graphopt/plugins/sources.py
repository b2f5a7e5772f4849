"""The user's own files that a plugin's code comes from."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path

_OUR_PACKAGES = ("graphopt", "graphopt_passes")


def imported_files(files: Iterable[Path], modules: Iterable[str]) -> list[Path]:
    """`modules`, and all that they and `files` import, but for what lies among installed packages.

    The plugins must have been loaded, since they may extend `sys.path`.
    """
    installed = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    found: dict[Path, None] = {}
    names = [*modules, *(name for path in files for name in _imports(path, ""))]
    for dotted in names:  # grows as it is read
        for file, name in _locate(dotted):
            if file not in found and not any(map(file.is_relative_to, installed)):
                found[file] = None
                names += _imports(
                    file, name if file.stem == "__init__" else name.rpartition(".")[0]
                )
    return list(found)


def _imports(path: Path, package: str) -> Iterator[str]:
    with suppress(OSError, SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                yield from (str(a.value) for a in node.args[:1] if isinstance(a, ast.Constant))


def _locate(dotted: str) -> Iterator[tuple[Path, str]]:
    """The files of a module and of the packages above it, found without running any."""
    parts, folders = dotted.split("."), None
    for count in range(1, len(parts) + 1 if parts[0] not in _OUR_PACKAGES else 0):
        name = ".".join(parts[:count])
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if (spec := spec or PathFinder.find_spec(name, folders)) is None:
            return
        if spec.has_location and spec.origin:
            yield Path(spec.origin).resolve(), name
        if not (folders := list(spec.submodule_search_locations or ())):
            return
