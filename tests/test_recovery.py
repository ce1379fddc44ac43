"""Runs go on through crashes, freezes and cuts, or stop in a way that can be resumed."""

import errno
import gc
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from benchmarks.daemons import Federation, ProcessFederation, dksvd, free_address, wait_until
from benchmarks.faults import run_with_faults, same_model_everywhere, schedule
from benchmarks.relays import Relays
from coordinator import conductor
from coordinator.training import train
from dksvd import load_model
from dksvd.base.errors import DksvdError, Refusal
from dksvd.engine.state import State
from dksvd.engine.trainer import Trainer
from dksvd.methods import make_job
from dksvd.simulation.federation import LocalFederation
from dksvd.wire import channels
from dksvd_cli.provisioning import provision
from site_server.run_store import RunStore
from tests.samples import QUICK, as_options, blobs, site_tables

TABLES = site_tables(*blobs(), 4)
PLAIN = QUICK | {"protection": "none", "iterations": 10}
OPEN = {"least_protection": "none", "allow_dropouts": True}


def undisturbed(**settings):
    return LocalFederation(TABLES, make_job(**PLAIN | settings)).run().fingerprint


def at_step(step, action):
    """A progress callback that acts once."""
    pending = [action]
    return lambda progress: progress.step >= step and pending and pending.pop()()


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def four(tmp_path, monkeypatch):
    monkeypatch.setattr(conductor, "CHECKPOINT_SECONDS", 0)
    with Federation(tmp_path, TABLES, **OPEN) as federation:
        yield federation


def restart(federation, site):
    federation.stop(site)
    federation.start(site)


@pytest.mark.parametrize("method", ["dksvd", "refined"])
def test_a_site_restarted_at_every_step_loses_no_work_and_changes_no_bit(four, method):
    settings, steps = {"method": method, "iterations": 3}, []

    def strike(progress):
        steps.append(progress.step)
        if steps.count(progress.step) == 1 and progress.step < 14:
            restart(four, f"s{progress.step % 4}")

    outcome = four.train(**PLAIN | settings, on_progress=strike)
    assert outcome.model.fingerprint == undisturbed(**settings)
    assert steps == sorted(steps) and outcome.run.recoveries >= 8


@pytest.mark.parametrize(("allow_dropouts", "reached"), [(False, 7), (True, 6)])
def test_sites_work_while_the_coordinator_is_late_unless_one_may_drop_out(
    four, allow_dropouts, reached
):
    def all_wait():
        statuses = four.statuses().values()
        return {(each.step, *each.waiting_for) for each in statuses} == {(reached, "coordinator")}

    late = at_step(6, lambda: wait_until(all_wait, 20))
    outcome = four.train(**PLAIN, allow_dropouts=allow_dropouts, on_progress=late)
    assert outcome.model.fingerprint == undisturbed(allow_dropouts=allow_dropouts)


def test_a_site_that_comes_back_at_another_address_is_found(four):
    def come_back():
        provision(four.root, four.addresses)
        four.start("s2")

    later = threading.Timer(0.5, come_back)

    def move():
        four.stop("s2")
        four.addresses["s2"] = free_address()
        later.start()

    assert four.train(**PLAIN, on_progress=at_step(5, move)).model.fingerprint == undisturbed()
    later.join()


def test_changed_data_is_noticed_and_the_run_stays_resumable(four):
    def swap():
        four.tables["s1"] = TABLES["s2"]
        restart(four, "s1")

    with pytest.raises(DksvdError, match=r"s1: its data has changed.*--resume"):
        four.train(**PLAIN, on_progress=at_step(6, swap))
    four.tables["s1"] = TABLES["s1"]
    restart(four, "s1")
    assert four.train(resume=True).model.fingerprint == undisturbed()


def test_an_absent_site_is_named_and_the_run_stays_resumable(four):
    with pytest.raises(DksvdError, match=r"gave up on s3 after 0\.5 s.*nothing listens"):
        four.train(**PLAIN, wait=0.5, on_progress=at_step(6, lambda: four.stop("s3")))
    four.start("s3")
    with pytest.raises(DksvdError, match="own settings"):
        four.train(resume=True, atoms=31)
    assert four.train(resume=True).model.fingerprint == undisturbed()
    with pytest.raises(DksvdError, match="no unfinished run"):
        four.train(resume=True)


def test_a_new_run_replaces_an_abandoned_one(four):
    with pytest.raises(KeyboardInterrupt):
        four.train(**PLAIN, on_progress=at_step(6, interrupt))
    assert four.train(**PLAIN, seed=1).model.fingerprint == undisturbed(seed=1)


def test_a_second_coordinator_cannot_disturb_a_run(four):
    shutil.copytree(four.coordinator, four.root / "copy")

    def intrude():
        with pytest.raises(DksvdError, match="another dksvd process"):
            four.train(**PLAIN)
        for options in {"resume": True}, PLAIN:
            shutil.copy(four.coordinator / "run.json", four.root / "copy")
            with pytest.raises(DksvdError, match="busy with a run"):
                train(four.root / "copy", wait=0.3, **options)

    outcome = four.train(**PLAIN, on_progress=at_step(6, intrude))
    assert (outcome.run.recoveries, outcome.model.fingerprint) == (0, undisturbed())


def test_a_cut_link_is_routed_around_and_one_open_end_is_enough(four):
    relays = Relays(four)
    relays.block("s0", "s2")
    outcome = four.train(**PLAIN, on_progress=at_step(6, lambda: relays.cut("s0", "s1")))
    assert outcome.model.fingerprint == undisturbed()
    tree = {frozenset(edge) for edge in outcome.run.tree.items()}
    assert {"s0", "s1"} not in tree and {"s0", "s2"} in tree


def test_a_full_disk_is_named_and_the_last_checkpoint_is_kept(four, monkeypatch):
    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        fill = at_step(8, lambda: disk.setattr("pathlib.Path.write_bytes", full))
        with pytest.raises(DksvdError, match="No space left"):
            four.train(**PLAIN, on_progress=fill)
        four.wait_until_idle()  # or a slow site would find room again
    restart(four, "s0")
    steps = []
    outcome = four.train(resume=True, on_progress=lambda progress: steps.append(progress.step))
    # Every other step is saved, and the sites are at work on step 8 when the disk fills.
    assert steps[0] in (7, 9) and outcome.model.fingerprint == undisturbed()


def test_a_run_goes_on_without_a_dropout_and_sums_no_step_twice(four, monkeypatch):
    update, service = Trainer.update, four.running["s3"]._service
    stopping = threading.Thread(target=four.stop, args=["s3"])

    def leave_after_the_sum(self):
        if self.aggregator.site == "s3" and self.state.step == 9:
            stopping.start()
            assert service._attempt.cancelled.wait(90)
        return update(self)

    monkeypatch.setattr(Trainer, "update", leave_after_the_sum)
    model = four.train(**QUICK | {"iterations": 10}, allow_dropouts=True, wait=0.5).model
    stopping.join()
    assert list(model.run.dropped) == ["s3"]
    x, y = blobs(seed=1)
    assert (model.predict(x) == y).mean() > 0.9
    store = RunStore.open(four.root / "s0")
    with pytest.raises(Refusal, match="another set of sites"):
        store.record_release(("s0", "s1", "s2"), "9.1", b"")
    assert store.skip_to(("s0", "s1", "s2")) == 10


def test_a_dropout_below_the_least_sites_stops_the_run(four):
    four.set_policy("s0", least_sites=4, **OPEN)
    leave = at_step(8, lambda: four.stop("s3"))
    with pytest.raises(DksvdError, match="needs 4 sites"):
        four.train(**PLAIN, allow_dropouts=True, wait=0.3, on_progress=leave)
    four.start("s3")
    assert four.train(resume=True).model.fingerprint == undisturbed()


def test_a_slow_site_is_not_taken_for_dead(four, monkeypatch):
    code, seen, told = Trainer.code, [], []

    def slow(self):
        if self.aggregator.site == "s2" and self.state.step == 5:
            time.sleep(channels.PING_SECONDS + channels.PING_TIMEOUT_SECONDS + 4)
            wait_until(lambda: told)
            seen.append(dksvd("status", four.coordinator).stdout)
        code(self)

    monkeypatch.setattr(Trainer, "code", slow)
    assert four.train(**PLAIN, wait=1, tell=told.append).run.recoveries == 0
    assert told == ["Still working, and alive: s2"]
    rows = {line.split()[0]: line.split()[-1] for line in seen[0].splitlines()}
    assert (rows["s2"], rows["s1"]) == ("coding", "s2")


def test_a_daemon_serves_job_after_job_without_growing(four, request):
    def states():
        return sum(type(thing) is State for thing in gc.get_objects())

    gc.collect()
    gc.disable()  # an idle daemon makes too few objects to start a collection
    request.addfinalizer(gc.enable)
    before, threads = states(), threading.active_count()
    for _ in range(7):
        four.train(**PLAIN)
        four.wait_until_idle()  # calls that overlap by chance would each keep a thread
    # Each site keeps its last two states and checkpoints, and a few idle threads.
    wait_until(
        lambda: states() <= before + 2 * 4 and threading.active_count() <= threads + 6 * 4, 20
    )
    assert len(list(four.root.glob("*/run/*.checkpoint"))) <= 2 * 4


def test_processes_killed_frozen_and_cut_at_random_give_the_undisturbed_bits(tmp_path):
    settings = {"iterations": 150}
    with ProcessFederation(tmp_path, TABLES, **OPEN) as federation:
        outcomes = run_with_faults(federation, PLAIN | settings, schedule(5, 0, list(TABLES)))
    assert sum(outcome.run.recoveries for outcome in outcomes) > 0
    assert all(same_model_everywhere(federation, outcomes))
    assert {outcome.model.fingerprint for outcome in outcomes} == {undisturbed(**settings)}


# So that the run cannot end before it is killed, however late the test looks.
COMMAND_THAT_STALLS = """
import contextlib, time
from dksvd_cli import main, output
output.progress_bar = lambda: contextlib.nullcontext(lambda at: at.step > 300 and time.sleep(600))
main.main()
"""


def test_a_killed_coordinator_resumes_a_frozen_site_is_named_and_sigterm_is_clean(tmp_path):
    settings, out = PLAIN | {"iterations": 400}, tmp_path / "model"
    with ProcessFederation(tmp_path, TABLES, **OPEN) as federation:
        words = ["train", federation.coordinator, "--out", out, *as_options(settings)]
        run = subprocess.Popen([sys.executable, "-c", COMMAND_THAT_STALLS, *words])
        wait_until(lambda: federation.statuses()["s0"].step > 10)
        run.kill()
        run.wait()
        federation.wait_until_idle()
        freeze = at_step(0, lambda: federation.running["s1"].send_signal(signal.SIGSTOP))
        with pytest.raises(DksvdError, match=r"gave up on s1.*does not answer"):
            federation.train(resume=True, wait=1, on_progress=freeze)
        federation.running["s1"].send_signal(signal.SIGCONT)
        assert dksvd("train", federation.coordinator, "--out", out, "--resume").returncode == 0
        federation.running["s0"].terminate()
        assert federation.running["s0"].wait(30) == 0
    assert load_model(out).fingerprint == undisturbed(iterations=400)
    assert "Traceback" not in (tmp_path / "s0.log").read_text()
