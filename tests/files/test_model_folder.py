import subprocess
import sys
from pathlib import Path

import pytest

from graphopt import InputError
from graphopt.files import model_folder
from graphopt.files.model_folder import replacing_folder

# Saves a folder again and again, each time in a child that is killed one line later.
KILLED_AT_EACH_LINE = """
import itertools, os, signal, sys
from pathlib import Path
import graphopt

result, out = graphopt.optimize("in"), Path("out")

def listing():
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

def killer(lines):
    def trace(frame, event, _):
        if event == "line" and next(lines, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace
    watched = ("model_folder.py", "result.py")
    return lambda frame, *_: trace if frame.f_code.co_filename.endswith(watched) else None

result.save(out)
new = listing()
for stop in itertools.count():
    for path in new:
        path.write_bytes(new[path] if path.name == ".graphopt" else b"earlier")
    earlier = listing()
    if not (child := os.fork()):
        sys.settrace(killer(iter(range(stop))))
        result.save(out)
        os._exit(0)
    is_killed = os.waitpid(child, 0)[1] != 0
    print({True: "earlier"}.get(listing() == earlier, "new" if listing() == new else "broken"))
    if not is_killed:
        break
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_kill_at_any_moment_leaves_a_whole_folder(make_model, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/model.onnx").write_bytes(make_model().SerializeToString())
    (tmp_path / "in/config.json").write_text("{}")
    command = [sys.executable, "-c", KILLED_AT_EACH_LINE]
    states = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert set(states) == {"earlier", "new"} and states.count("new") > 1


def write(folder, *names):
    with replacing_folder(folder) as draft:
        for name in names:
            (draft / name).write_text(name)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_only_what_graphopt_wrote_is_replaced(can_exchange, tmp_path, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(model_folder, "_exchanged", lambda *_: False)
    write(out := tmp_path / "out", "a", "b")
    (out / ".DS_Store").touch()
    write(out, "c")
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "c", ".graphopt"}
    Path(out, "README.md").write_text("mine")
    with pytest.raises(InputError, match=r"it holds README\.md"):
        write(out, "d")
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "c", ".graphopt", "README.md"}
