"""The coordinator's run.json outlasts a full disk and an upgrade, and no .part file stays."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator import conductor
from dksvd.base.errors import DksvdError
from dksvd.base.storage import write_atomically
from dksvd.base.version import RELEASE
from tests.samples import QUICK
from tests.test_recovery import at_step, interrupt

OLD_RUN = Path(__file__).with_name("stored") / "1/run.json"


def fill_disk(monkeypatch, name):
    write = Path.write_bytes

    def full(path, content):
        if path.name.startswith(f".{name}."):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", full)


@pytest.mark.parametrize("name", ["run.json", "copy.dksvd"])
def test_a_full_disk_is_named_and_the_run_resumes(federation, monkeypatch, name):
    monkeypatch.setattr(conductor, "CHECKPOINT_SECONDS", 0)
    out, message = federation.coordinator / "copy.dksvd", "No space left.*free some.*--resume"
    with monkeypatch.context() as disk:
        fill = at_step(1, lambda: fill_disk(disk, name))
        with pytest.raises(DksvdError, match=f"{federation.coordinator / name}: {message}"):
            federation.train(**QUICK, out=out, on_progress=fill)
    assert not list(federation.coordinator.glob(".*.part"))
    assert federation.train(resume=True, out=out).model and out.exists()


def test_a_disk_that_is_full_from_the_start_costs_the_sites_nothing(federation, monkeypatch):
    fill_disk(monkeypatch, "run.json")
    with pytest.raises(DksvdError, match=r"run\.json: No space left.*its disk$"):
        federation.train(**QUICK)
    assert not list(federation.root.glob("*/run"))


def test_a_run_of_another_release_is_neither_resumed_nor_destroyed(federation):
    path, told = federation.coordinator / "run.json", []
    for aside in "run-0.1.0.json", "run-0.1.0-2.json":
        shutil.copy(OLD_RUN, path)
        with pytest.raises(DksvdError, match=r"finish it with cloud-dksvd 0\.1\.0"):
            federation.train(resume=True)
        assert path.read_bytes() == OLD_RUN.read_bytes()
        with pytest.raises(KeyboardInterrupt):
            federation.train(**QUICK, tell=told.append, on_progress=at_step(1, interrupt))
        assert path.with_name(aside).read_bytes() == OLD_RUN.read_bytes()
        assert any(aside in notice for notice in told)
    saved = json.loads(path.read_text())
    assert (saved["version"], saved["release"]) == (2, RELEASE)
    path.write_text(json.dumps({"version": 7, "release": "9.1"}))
    with pytest.raises(DksvdError, match=r"finish it with cloud-dksvd 9\.1"):
        federation.train(resume=True)


WRITER = """
import sys
from dksvd.base.storage import replacing
with replacing(sys.argv[1]) as temporary:
    temporary.write_text("whole")
    print(flush=True)
    input()
"""


def test_the_next_write_removes_a_killed_writers_file_and_not_a_live_ones(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    live, killed = (
        subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / name], **pipes)
        for name in ("live", "killed")
    )
    assert live.stdout.readline() and killed.stdout.readline()
    killed.kill()
    killed.communicate()
    (tmp_path / ".download.part").touch()
    write_atomically(tmp_path / "other", "")
    live.communicate(b"\n")
    assert {path.name for path in tmp_path.iterdir()} == {"live", "other", ".download.part"}
    assert (tmp_path / "live").read_text() == "whole"
