"""What a Hugging Face folder keeps beside a model: configurations, and the model's processor."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.files.external import Origin
from graphopt.files.text import decode_text

INSTALL = "install it with: pip install 'graphopt[huggingface]'"
TOKENIZER = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
PREPROCESSOR = ("preprocessor_config.json", "processor_config.json")

_LEVELS_UP = 2


def beside(model: ir.Model, *names: str) -> Path | None:
    """The first of these files in the model's folder, or in the repository that this is part of."""
    if (path := Origin.of(model).path) is None:
        return None
    own = Path(os.path.normpath(path)).parent
    roots = (up for up in own.parents[:_LEVELS_UP] if os.path.isfile(up / "config.json"))  # noqa: PTH113
    # In a diffusers pipeline, text_encoder_2 goes with tokenizer_2.
    partner = own.parent / own.name.replace("text_encoder", "tokenizer")
    files = (folder / name for folder in (own, partner, *roots) for name in names)
    return next(filter(os.path.isfile, files), None)


def configuration(model: ir.Model, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    if (path := beside(model, name)) is None:
        return {}
    try:
        return dict(json.loads(decode_text(path.read_bytes())))
    except (OSError, ValueError, TypeError, InputError) as error:
        raise InputError(f"cannot read {path} ({error}); download or export it again") from error


def has_transformers() -> bool:
    return find_spec("transformers") is not None


def library(name: str, purpose: str) -> Any:
    try:
        with redirect_stderr(StringIO()):  # transformers remarks that there is no torch
            return import_module(name)
    except (ImportError, OSError) as error:
        raise InputError(
            f"{purpose} needs {name}, which does not import ({error}); {INSTALL}"
        ) from error


def processor(kind: str, source: Path) -> Any:
    """One of `transformers`' Auto classes, from a file or folder. No code in that is run."""
    files = sorted(source.iterdir()) if source.is_dir() else [source]
    changes = tuple(file.stat().st_mtime_ns for file in files if file.is_file())
    return _loaded(kind, source.absolute(), changes)


@lru_cache(maxsize=4)
def _loaded(kind: str, source: Path, changes: object) -> Any:
    transformers = library("transformers", "the model's processor")
    # Where torchvision is installed it would be chosen, and give other pixels.
    backend = {"backend": "pil"} if "Image" in kind else {}
    with processing(source):
        return getattr(transformers, kind).from_pretrained(
            str(source), local_files_only=True, trust_remote_code=False, **backend
        )


@contextmanager
def processing(source: Path) -> Iterator[None]:
    """Keeps `transformers` quiet, and turns whatever it raises into a message."""
    logging = library("transformers", "the model's processor").logging
    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        if "trust_remote_code" in str(error):
            cause = "it is code in that folder, which is never run"
        raise InputError(
            f"the processor in {source} cannot be used: {cause}; export the folder again, or save "
            "the processor's results as .npz"
        ) from error
    finally:
        logging.set_verbosity(level)
