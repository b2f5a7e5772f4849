"""Prints the lower bounds of the small dependencies as pins, for `make test-floors`."""

import re
import tomllib
from pathlib import Path

SMALL = ("filelock", "jinja2", "pillow", "pluggy", "pydantic", "rich", "typer")

if __name__ == "__main__":
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    floors = dict(re.findall(r"([\w-]+)>=([\d.]+)", " ".join(project["dependencies"])))
    print(*(f"{name}=={floors[name]}" for name in SMALL))
