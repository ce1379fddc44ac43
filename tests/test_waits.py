"""Every wait ends and names the right site, and no healthy site is given up on."""

import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

import grpc
import pytest

from benchmarks.daemons import Federation, ProcessFederation, dksvd, wait_until
from coordinator import conductor
from coordinator.conductor import join_command
from coordinator.journal import Journal
from coordinator.preflight import check
from dksvd.base.errors import DksvdError
from dksvd.base.records import digest
from dksvd.engine.trainer import Trainer
from dksvd.methods import make_job
from dksvd.pki.folder import Folder
from dksvd.wire.channels import dial
from dksvd.wire.v1 import site_pb2 as pb
from dksvd.wire.v1.site_pb2_grpc import SiteStub
from dksvd_cli.main import main
from site_server import watchdog
from site_server.host import Host
from site_server.links import LinkFailure
from site_server.run_store import RunStore
from site_server.service import SiteService
from tests.samples import QUICK, blobs, clinic, site_tables, sites_of
from tests.test_recovery import OPEN, PLAIN, TABLES, at_step, undisturbed


@pytest.fixture
def four(tmp_path, monkeypatch):
    monkeypatch.setattr(conductor, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 2)
    with Federation(tmp_path, TABLES, **OPEN) as federation:
        yield federation


@contextmanager
def hanging(path):
    """Opening the file blocks, as on a dead network disk, until the block ends."""
    content = path.read_bytes() if path.exists() else None
    path.unlink(missing_ok=True)
    os.mkfifo(path)
    try:
        yield
    finally:
        both_ends = os.open(path, os.O_RDWR)
        path.unlink()
        if content is not None:
            path.write_bytes(content)
        time.sleep(0.2)  # for a blocked writer to write while the pipe has a reader
        os.close(both_ends)


@pytest.mark.parametrize("name", ["audit.jsonl", "roster.toml", "policy.toml", "budget.json"])
def test_train_check_and_status_name_a_site_that_is_stuck_on_a_file(four, name, capsys):
    cause = f"it has been stuck on {name}"
    with hanging(four.root / "s1" / name):
        with pytest.raises(DksvdError, match=f"gave up on s1 after .*s1: {cause}"):
            four.train(**PLAIN, wait=0.5)
        (finding,), _ = check(Folder(four.coordinator), make_job(), True)
        assert finding.where == "s1" and cause in finding.text
        assert main(["status", str(four.coordinator)]) == 1
        assert f"s1: {cause}" in capsys.readouterr().out
    assert four.train(**PLAIN).model.fingerprint == undisturbed()


@pytest.mark.parametrize(
    "name", ["enlistment", "5.checkpoint", "model.dksvd"], ids=["Start", "Advance", "Finish"]
)
def test_a_disk_that_hangs_later_is_named_and_the_run_resumes(four, monkeypatch, name):
    write, healed = Path.write_bytes, threading.Event()

    def hang(path, content):
        if path.is_relative_to(four.root / "s2") and path.name.startswith(f".{name}."):
            healed.wait()
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", hang)
    try:
        with pytest.raises(DksvdError, match=f"gave up on s2 after .*stuck on {name}"):
            four.train(**PLAIN, wait=0.5)
    finally:
        healed.set()
    assert four.train(resume=True).model.fingerprint == undisturbed()


def test_a_site_that_is_joining_is_not_shown_as_idle_and_sigterm_stops_it(tmp_path):
    with ProcessFederation(tmp_path, site_tables(*blobs(), 3)) as federation:
        os.mkfifo(tmp_path / "s1/audit.jsonl")
        join = join_command(Journal.begin(make_job(), federation.addresses, True))
        with dial(Folder(federation.coordinator), federation.member("s1")) as channel:
            call = SiteStub(channel).Steer(iter([pb.Command(join=join)]))
            wait_until(lambda: federation.statuses()["s1"] != pb.SiteStatus())
            lines = dksvd("status", federation.coordinator).stdout.splitlines()
            (line,) = [line for line in lines if line.startswith("s1")]
            assert "idle" not in line
            federation.running["s1"].terminate()
            assert federation.running["s1"].wait(60) == 0
            call.cancel()


@contextmanager
def computing(monkeypatch, site, step):
    """The site's coding of that step lasts until released. Yields (reached, released)."""
    code, reached, released = Trainer.code, threading.Event(), threading.Event()

    def slow(self):
        if (self.aggregator.site, self.state.step) == (site, step):
            reached.set()
            released.wait()
        code(self)

    monkeypatch.setattr(Trainer, "code", slow)
    try:
        yield reached, released
    finally:
        released.set()


def test_a_computing_site_is_kept_while_a_dead_one_is_dropped(four, monkeypatch):
    told = []

    def strike():
        reached.wait()
        four.stop("s3")
        wait_until(lambda: "Going on without s3." in told)
        time.sleep(watchdog.STALL_SECONDS + 1)
        released.set()

    with computing(monkeypatch, "s1", 8) as (reached, released):
        threading.Thread(target=strike, daemon=True).start()
        outcome = four.train(**PLAIN, allow_dropouts=True, wait=0.5, tell=told.append)
    assert list(outcome.run.dropped) == ["s3"]
    assert not [notice for notice in told if "for s1" in notice]


def test_of_the_joins_that_queue_at_a_site_the_latest_wins(four, monkeypatch):
    service, release = four.running["s0"]._service, threading.Event()
    admit, caller, arrived = service.host.admit, SiteService._caller, []
    monkeypatch.setattr(service.host, "admit", lambda join: release.wait() and admit(join))
    monkeypatch.setattr(service, "_caller", lambda *call: arrived.append(caller(service, *call)))
    join = join_command(Journal.begin(make_job(), four.addresses, True), b"token")
    with dial(Folder(four.coordinator), four.member("s0")) as channel:
        calls = []
        for number in range(1, 5):
            commands = SimpleQueue()
            commands.put(pb.Command(join=join))
            calls.append((SiteStub(channel).Steer(iter(commands.get, None)), commands))
            wait_until(lambda number=number: len(arrived) == number)
            if number > 1:
                assert calls[-2][0].code() == grpc.StatusCode.CANCELLED
            time.sleep(0.3)
        release.set()
        assert next(calls[-1][0]).HasField("joined")
        for _, commands in calls:
            commands.put(None)
        assert list(calls[-1][0]) == []


def test_a_site_that_fails_late_has_its_own_time_to_come_back(four):
    back, told = threading.Timer(3, four.start, ["s1"]), []

    def restart_late(notice):
        told.append(notice)
        if notice.startswith("Waiting") and "for s3" in notice:
            time.sleep(4)
            four.stop("s1")
            back.start()

    leave = at_step(8, lambda: four.stop("s3"))
    outcome = four.train(**PLAIN, allow_dropouts=True, wait=6, on_progress=leave, tell=restart_late)
    back.join()
    assert list(outcome.run.dropped) == ["s3"] and any("for s1" in notice for notice in told)


@pytest.mark.parametrize("when", ["before the run", "at step 0"])
def test_a_run_goes_on_without_a_site_that_is_lost_at_once(four, when):
    leave = at_step(0, lambda: four.stop("s3"))
    if when == "before the run":
        four.stop("s3")
        leave = at_step(0, lambda: None)
    model = four.train(**QUICK, allow_dropouts=True, wait=0.3, on_progress=leave).model
    x, y = blobs(seed=1)
    assert model.run.dropped == {"s3": 0} and (model.predict(x) == y).mean() > 0.9


def test_sites_share_their_columns_when_the_first_leaves_during_the_start(tmp_path, monkeypatch):
    frames, begin_run = [clinic(seed) for seed in range(4)], Host.begin_run
    frames[0] = frames[0][["Dose", "Smoker", "Age", "Outcome"]]
    with Federation(tmp_path, sites_of(frames), **OPEN) as federation:

        def fail_once_at_s1(host, *arguments):
            if host.folder.name == "s1" and "s0" in federation.running:
                wait_until(lambda: RunStore.open(tmp_path / "s2"))
                federation.stop("s0")
                raise LinkFailure("the link to s0 broke")
            return begin_run(host, *arguments)

        monkeypatch.setattr(Host, "begin_run", fail_once_at_s1)
        outcome = federation.train(**QUICK, label="Outcome", allow_dropouts=True, wait=1)
    assert outcome.run.dropped == {"s0": 0}
    assert len({digest(RunStore.open(tmp_path / f"s{n}").manifest.columns) for n in (1, 2, 3)}) == 1
