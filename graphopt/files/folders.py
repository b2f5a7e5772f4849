"""The files that a user means by a folder."""

import os
from pathlib import Path

_LITTER = (".ds_store", "thumbs.db", "desktop.ini", "__macosx", "__pycache__")


def files_below(folder: Path) -> list[Path]:
    """Links are followed. What is hidden, or was left there by a file manager, is passed over."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        is_circle = here.resolve() in {
            above.resolve() for above in here.parents if above.is_relative_to(folder)
        }
        if is_circle:
            folders.clear()
            continue
        folders[:] = filter(_is_meant, folders)
        found += [here / name for name in names if _is_meant(name)]
    return found


def _is_meant(name: str) -> bool:
    return not (name.startswith(".") or is_litter(name))


def is_litter(name: str) -> bool:
    return name.lower() in _LITTER or name.startswith("._")
