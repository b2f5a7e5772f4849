import itertools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

from graphopt.base.errors import InputError
from graphopt.files import limits
from graphopt.files.atomic import write_atomically
from graphopt.files.load import load
from graphopt.files.save import save, to_proto

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes")
both_forms = pytest.mark.parametrize("external", [False, True])


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def weights_at(path):
    return [tensor.raw_data for tensor in onnx.load(path).graph.initializer]


def weights_of(proto):
    return [tensor.raw_data for tensor in proto.graph.initializer]


@both_forms
def test_the_form_is_kept_and_the_bytes_are_the_same_each_time(external, make_model, tmp_path):
    onnx.save(make_model(), tmp_path / "in.onnx", save_as_external_data=external, location="w")
    out = tmp_path / "new" / "out.onnx"
    save(load(tmp_path / "in.onnx"), out)
    first = files_in(out.parent)
    save(load(out), out)
    assert files_in(out.parent) == first
    assert sorted(first) == ["out.onnx", "out.onnx.data"][: 1 + external]
    assert weights_at(out) == weights_of(make_model())
    onnx.checker.check_model(out)


def test_a_model_past_the_file_limit_gets_external_data(make_model, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2000)
    save(load(make_model()), tmp_path / "m.onnx", external_data=False)
    assert (tmp_path / "m.onnx").stat().st_size < 2000
    assert weights_at(tmp_path / "m.onnx") == weights_of(make_model())


@both_forms
def test_a_model_saved_over_its_source_stays_usable(external, make_model, tmp_path):
    path = tmp_path / "m.onnx"
    save(load(make_model()), path, external_data=external)
    model, stale = load(path), load(path)
    model.producer_name = "moves every offset"
    save(model, path)
    assert weights_of(to_proto(model)) == weights_of(make_model())
    with pytest.raises(InputError, match="was changed"):
        to_proto(stale)


@pytest.mark.parametrize("name", ["m.onnx", "m.onnx.data"])
def test_the_data_of_a_renamed_input_is_not_overwritten(name, make_model, tmp_path):
    save(load(make_model()), tmp_path / "m.onnx", external_data=True)
    original = (tmp_path / "m.onnx").rename(tmp_path / "original.onnx")
    before = files_in(tmp_path)
    with pytest.raises(InputError, match="keeps its weights there"):
        save(load(original), tmp_path / name)
    assert files_in(tmp_path) == before


def stop_at_file_operation(count, stop):
    """Calls `stop` just before the `count`-th operation on a file from now on."""
    seen = itertools.count()

    def hook(event, _):
        if event in ("open", "os.rename", "os.remove", "os.chmod") and next(seen) == count:
            stop()

    sys.addaudithook(hook)


def in_child(work):
    """Runs `work` in a forked process, and returns whether it came to its end."""
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@posix_only
@both_forms
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_a_signal_at_any_step_leaves_a_whole_model(signal_name, external, make_model, tmp_path):
    old, new = make_model(seed=1), make_model(seed=2, size=40)
    outcomes = []
    for step in itertools.count():
        path = tmp_path / str(step) / "m.onnx"
        save(load(old), path, external_data=external)

        def interrupted_save(step=step, path=path):
            model = load(new)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            stop_at_file_operation(step, lambda: signal.raise_signal(getattr(signal, signal_name)))
            save(model, path, external_data=external)

        finished = in_child(interrupted_save)
        outcomes.append([weights_of(old), weights_of(new)].index(weights_at(path)))
        if signal_name == "SIGINT":
            assert set(files_in(path.parent)) <= {"m.onnx", "m.onnx.data"}
        if finished:
            break
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


@posix_only
@both_forms
def test_a_full_disk_changes_nothing(external, make_model, tmp_path):
    import resource

    save(load(make_model()), tmp_path / "m.onnx", external_data=external)
    before = files_in(tmp_path)
    larger = load(make_model(size=64))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, usual[1]))
    try:
        with pytest.raises(InputError, match="free some space"):
            save(larger, tmp_path / "m.onnx", external_data=external)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert files_in(tmp_path) == before


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_read_only_folder_changes_nothing(make_model, tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"earlier")
    model = load(make_model())

    def save_as_a_user():
        os.chdir(tmp_path)
        if os.getuid() == 0:
            os.setuid(65534)  # root may write anywhere
        with pytest.raises(InputError, match=r"cannot write m\.onnx: Permission denied"):
            save(model, "m.onnx")

    tmp_path.chmod(0o555)
    refused = in_child(save_as_a_user)
    tmp_path.chmod(0o700)
    assert refused
    assert files_in(tmp_path) == {"m.onnx": b"earlier"}


def test_writers_at_once_leave_one_matching_pair(make_model, tmp_path):
    protos = [make_model(seed, size=32 + seed) for seed in range(4)]
    path = tmp_path / "m.onnx"
    with ThreadPoolExecutor(4) as pool:
        for _ in range(8):
            list(pool.map(lambda proto: save(load(proto), path, external_data=True), protos))
            assert weights_at(path) in [weights_of(proto) for proto in protos]
    assert sorted(files_in(tmp_path)) == ["m.onnx", "m.onnx.data"]


@pytest.mark.parametrize(
    ("name", "message"),
    [(".", "is a folder"), ("file/m.onnx", "cannot write"), ("m.onnxtxt", "binary ONNX")],
)
def test_impossible_destinations(name, message, make_model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        save(load(make_model()), tmp_path / name)
    assert list(files_in(tmp_path)) == ["file"]


@posix_only
def test_a_pipe_is_not_replaced_and_permissions_are_kept(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="device or a pipe"):
        write_atomically(tmp_path / "pipe", "text")
    report = tmp_path / "report"
    report.touch(mode=0o600)
    write_atomically(report, "é")
    assert (report.read_bytes(), report.stat().st_mode & 0o777) == ("é".encode(), 0o600)
