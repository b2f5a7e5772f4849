import errno
import os

import numpy as np
import pytest

from graphopt.files.copying import copy_bytes


@pytest.mark.parametrize("calls_before_refusal", [0, 1, 99])
def test_a_stretch_lands_between_other_writes(calls_before_refusal, tmp_path, monkeypatch):
    """Some file systems refuse to copy inside the kernel, and any may copy less than asked."""
    in_kernel, calls = getattr(os, "copy_file_range", None), iter(range(calls_before_refusal))

    def reluctant(source, target, count, *offsets):
        if next(calls, None) is None:
            raise OSError(errno.EXDEV, "another file system")
        return in_kernel(source, target, min(count, 700_001), *offsets)

    monkeypatch.setattr(os, "copy_file_range", reluctant, raising=False)
    content = np.random.default_rng(0).bytes(3_000_000)
    (tmp_path / "a").write_bytes(content)
    with (tmp_path / "a").open("rb") as source, (tmp_path / "b").open("xb") as target:
        source.read(5)
        target.write(b"head")
        copy_bytes(source, target, 2_500_000)
        target.write(b"tail")
    assert (tmp_path / "b").read_bytes() == b"head" + content[5:2_500_005] + b"tail"
