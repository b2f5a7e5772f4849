"""What was released keeps working.

`surface.txt` lists its names and arguments. `project/` is a build, as that release wrote it.
"""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

import graphopt
from graphopt import cli
from tests.released.surface import surface

HERE = Path(__file__).parent


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "project", tmp_path / "project"))


def keys(content, path=""):
    """Each key with the type of what it holds. Counts by operator are data, not keys."""
    if isinstance(content, list):
        return {key for item in content for key in keys(item, f"{path}[]")}
    if isinstance(content, dict) and not path.endswith(
        ("operators", "removed", "added", "outputs")
    ):
        return {path}.union(*(keys(item, f"{path}.{name}") for name, item in content.items()))
    is_optional = content is None or path.endswith("noise_floor")
    return {path} if is_optional else {path, f"{path}: {type(content).__name__}"}


def test_every_name_and_argument_is_still_there():
    released = (HERE / "surface.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(set(released) - set(surface())) == []


def test_the_configuration_builds_and_the_reports_keep_their_keys(project):
    assert cli.run(["build", "--force", "--quiet"]) == 0
    for name in ("exact.json", "small.json"):
        old, new = (
            json.loads((top / "dist" / name).read_bytes()) for top in (HERE / "project", Path())
        )
        assert keys(old) - keys(new) == set()
        assert new["schema_version"] == 1


def test_the_stamps_still_vouch_for_their_outputs(project):
    for path in Path("dist").glob("*.stamp"):
        stamp = json.loads(path.read_bytes())
        packages = [entry.split()[0] for entry in stamp["the versions"].split(", ")]
        stamp["the versions"] = ", ".join(f"{name} {version(name)}" for name in packages)
        path.write_text(json.dumps(stamp))
    assert cli.run(["build", "--check"]) == 0
    Path("samples/1.npz").unlink()
    assert cli.run(["build", "--check"]) == 1


def test_the_reproducer_still_shows_its_difference(project):
    [folder] = Path("dist/exact.onnx.reproducers").iterdir()
    found = graphopt.verify(
        folder / "before.onnx", folder / "after.onnx", inputs=folder / "inputs.npz"
    )
    assert (found.verdict, found.difference.kind) == ("rejected", "given")
