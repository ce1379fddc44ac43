"""Each site has the last word, and keeps a record of it."""

import json
import threading
import time
import tomllib
import urllib.request

import numpy as np
import pandas as pd
import pytest
from dp_accounting import get_epsilon_gaussian, get_sigma_gaussian

from benchmarks.daemons import Federation, free_address, wait_until
from benchmarks.relays import Relays
from coordinator.conductor import join_command
from coordinator.journal import Journal
from coordinator.preflight import check
from dksvd.base.errors import DksvdError
from dksvd.engine.trainer import Trainer
from dksvd.files.frames import as_table
from dksvd.methods import make_job
from dksvd.pki.folder import Folder
from site_server.consent import Approvals
from site_server.links import Links
from site_server.logs import Metrics
from site_server.policy import Policy
from site_server.run_store import RunStore
from tests.samples import QUICK, blobs, site_tables


def test_the_template_is_the_default_policy():
    assert Policy.model_validate(tomllib.loads(Policy.template())) == Policy()


def test_each_rule_refuses_by_name_and_nothing_is_sent(federation):
    # Only s1 objects, so it has read each policy before the next one is written.
    for site in "s0", "s2":
        federation.set_policy(site, least_protection="none", allow_dropouts=True)
    for policy, settings, cause in [
        ({}, {"protection": "none"}, 'least_protection = "none"'),
        ({"least_sites": 4}, {}, "needs 4 sites"),
        ({"least_rows": 1000}, {}, "least_rows"),
        ({"least_protection": "epsilon"}, {}, "add --epsilon"),
        ({"budget_epsilon": 5}, {}, "add --epsilon"),
        ({"least_colluders": 2}, {}, "--colluders 2"),
        ({"share_model": False}, {}, "without --out"),
        ({}, {"allow_dropouts": True}, "allow_dropouts = true"),
        ({"most_atoms": 10}, {}, "10 atoms"),
        ({"most_iterations": 5}, {}, "5 iterations"),
        ({"most_atoms": 50}, {"epsilon": 8, "atoms": None}, "needs --atoms"),
        ({"most_memory_mb": 100}, {"atoms": 8000}, "would need about"),
        ({"group": "1"}, {}, "needs --group 1"),
    ]:
        federation.set_policy("s1", **policy)
        with pytest.raises(DksvdError, match=cause):
            federation.train(**QUICK | settings)
        federation.wait_until_idle()  # or s1 could log the next job as one that found it busy
    assert {entry["event"] for entry in federation.audit("s1")} <= {"asked", "refused"}


def test_two_sites_must_opt_in(tmp_path):
    with Federation(tmp_path, site_tables(*blobs(), 2)) as federation:
        with pytest.raises(DksvdError, match=r"sets least_sites = 2 in policy\.toml"):
            federation.train(**QUICK)
        for site in federation.tables:
            federation.set_policy(site, least_sites=2)
        assert federation.train(**QUICK).model


def test_the_model_can_stay_at_the_sites(federation):
    federation.set_policy("s2", share_model=False)
    outcome = federation.train(**QUICK, model_copy=False)
    assert outcome.model is None and outcome.evaluation.rows > 0
    assert (federation.root / "s2" / "model.dksvd").exists()


def test_an_approval_is_for_one_run_of_one_job(federation):
    federation.set_policy("s1", approve_jobs=True)
    approvals = Approvals(federation.root / "s1")
    with pytest.raises(DksvdError, match="must approve") as refusal:
        federation.train(**QUICK)
    (code,) = approvals.pending()
    assert code in str(refusal.value)
    approvals.approve(code)
    with pytest.raises(DksvdError, match="must approve"):
        federation.train(**QUICK, seed=1)
    assert federation.train(**QUICK).model
    with pytest.raises(DksvdError, match="must approve"):
        federation.train(**QUICK)


def debits(federation):
    budget = json.loads((federation.root / "s1" / "budget.json").read_text())
    return [debit["epsilon"] for debit in budget["debits"]]


def test_the_budget_is_debited_before_each_release_and_outlasts_a_restart(federation, monkeypatch):
    federation.set_policy("s1", budget_epsilon=10)
    send, debited = Links._send, {}

    def spy(links, exchange, step):
        if links.site == "s1":
            debited.setdefault(step, *debits(federation))
        send(links, exchange, step)

    def stop_early(progress):
        if progress.step == 3:
            wait_until(lambda: 3 in debited)
            raise KeyboardInterrupt

    monkeypatch.setattr(Links, "_send", spy)
    with pytest.raises(KeyboardInterrupt):
        federation.train(**QUICK, epsilon=8, on_progress=stop_early)
    federation.stop("s1")
    federation.start("s1")
    assert 0 < debited[0] < debited[1] < debited[2] < debited[3] == debits(federation)[0] < 8
    assert federation.train(resume=True).model.privacy.epsilon == 8
    assert debits(federation) == [8]
    with pytest.raises(DksvdError, match="ε = 2 and"):
        federation.train(**QUICK, epsilon=3)


def test_check_foresees_unnamed_classes_and_the_failed_run_pays_for_its_first_step(federation):
    coordinator = Folder(federation.coordinator)
    assert "--classes" in check(coordinator, make_job(epsilon=0.5), True)[0][0].text
    assert not check(coordinator, make_job(epsilon=0.5, classes="0,1,2"), True)[0]
    with pytest.raises(DksvdError, match="--classes"):
        federation.train(**QUICK, epsilon=0.5)
    multiplier = get_sigma_gaussian(0.5, 5e-7) / 0.01**0.5
    assert debits(federation) == [pytest.approx(get_epsilon_gaussian(multiplier, 5e-7))]


def test_repeated_jobs_on_the_same_data_wait_for_the_owner(federation):
    assert Policy().most_unapproved_jobs == 20
    federation.set_policy("s1", most_unapproved_jobs=2)
    federation.train(**QUICK), federation.train(**QUICK, seed=1)
    federation.stop("s1")
    federation.start("s1")
    with pytest.raises(DksvdError, match=r"s1: after 2 jobs .* must approve"):
        federation.train(**QUICK)
    assert federation.train(**QUICK, epsilon=8, classes="0,1,2").model
    approvals = Approvals(federation.root / "s1")
    approvals.approve(*approvals.pending())
    assert federation.train(**QUICK).model
    with pytest.raises(DksvdError, match="must approve"):
        federation.train(**QUICK)
    federation.stop("s1")
    federation.tables["s1"] = federation.tables["s2"]
    federation.start("s1")
    assert federation.train(**QUICK).model


@pytest.mark.parametrize("text", ["", "# least_sites = 5\n"])
def test_an_empty_policy_is_refused(federation, text):
    (federation.root / "s1" / "policy.toml").write_text(text)
    with pytest.raises(DksvdError, match=r"s1: its policy\.toml"):
        federation.train(**QUICK)
    federation.stop("s1")
    with pytest.raises(DksvdError, match="is empty"):
        federation.start("s1")


def test_a_site_of_another_release_is_named(federation, monkeypatch):
    monkeypatch.setattr("site_server.host.RELEASE", "9.9.9")
    with pytest.raises(DksvdError, match=r"s\d: it runs release 9\.9\.9"):
        federation.train(**QUICK)


def test_a_check_cannot_replace_the_store_of_a_run_that_is_beginning(federation, monkeypatch):
    federation.train(**QUICK)
    create, open_store, checks = RunStore.create, RunStore.open, []
    opened, created = threading.Event(), threading.Event()

    def open_slowly(folder):
        store = open_store(folder)
        if threading.current_thread() in checks:
            opened.set()
            created.wait(1)
            time.sleep(0.1)
        return store

    def create_during_a_check(folder, manifest):
        if folder.name != "s1":
            return create(folder, manifest)
        join = join_command(Journal.begin(make_job(), federation.tables, True))
        checks.append(threading.Thread(target=host.admit, args=[join]))
        checks[0].start()
        opened.wait(1)
        store = create(folder, manifest)
        created.set()
        return store

    host = federation.running["s1"]._service.host
    monkeypatch.setattr(RunStore, "open", open_slowly)
    monkeypatch.setattr(RunStore, "create", create_during_a_check)
    federation.train(**QUICK, seed=7)
    checks[0].join()
    assert host.store.job.seed == 7


def frames(sites=3):
    x, y = blobs()
    frame = pd.DataFrame({"age": x[:, 0], "dose": x[:, 1], "secret": x[:, 2]})
    return {f"s{n}": (as_table(frame[n::sites], y[n::sites]), None) for n in range(sites)}


def test_a_column_not_on_offer_is_never_named(tmp_path):
    with Federation(tmp_path, frames(), columns=("Age", "dose")) as federation:
        model = federation.train(**QUICK).model
    assert model.encoding.columns.numbers == ("age", "dose")
    assert b"secret" not in model.to_bytes()


def test_a_column_not_on_offer_cannot_be_reached_through_the_test_file(tmp_path):
    x, y = blobs(classes=2)
    table = as_table(pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y, "hiv": 0}), None)
    tables = dict.fromkeys(["s0", "s1", "s2"], (table, table))
    with Federation(tmp_path, tables, columns=("a", "b", "y")) as federation:
        figures = federation.train(**QUICK, label=-1).evaluation
    assert sum(figures.confusion[1]) == pytest.approx(3 * y.sum(), abs=12)


def test_the_limit_on_iterations_holds_for_the_defaults_too(federation):
    federation.set_policy("s0", most_iterations=5)
    with pytest.raises(DksvdError, match="5 iterations at most"):
        federation.train()


def test_an_exceptions_text_stays_at_the_site(federation, monkeypatch, caplog):
    def fail(self):
        raise ValueError("patient 4711 weighs 93")

    monkeypatch.setattr(Trainer, "code", fail)
    with pytest.raises(DksvdError, match="unexpected error") as failure:
        federation.train(**QUICK)
    assert "weighs" in caplog.text
    assert "weighs" not in str(failure.value) + str([*map(federation.audit, federation.tables)])


def test_the_audit_log_and_metrics_count_the_bytes_to_each_neighbour(federation):
    address = free_address()
    federation.stop("s1")
    federation.start("s1", metrics=Metrics(address))
    run = federation.train(**QUICK, topology="line").run

    def sent(site):
        (entry,) = (entry for entry in federation.audit(site) if entry["event"] == "sent")
        return entry["bytes"]

    assert [sorted(sent(site)) for site in run.sites] == [["s1"], ["s0", "s2"], ["s1"]]
    assert sum(sum(sent(site).values()) for site in run.sites) == run.bytes_sent
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    lines = opener.open(f"http://{address}/metrics").read().decode().splitlines()
    counted = [
        float(line.split()[1]) for line in lines if line.startswith("dksvd_sent_bytes_total")
    ]
    assert sum(counted) == sum(sent("s1").values())


def test_a_site_is_told_what_it_gained(federation):
    federation.stop("s1")
    federation.start("s1", compare_alone=True)
    outcome, path = federation.train(**QUICK), federation.root / "s1/run/notices.txt"
    wait_until(lambda: path.exists() and "trained here alone" in path.read_text())
    assert "alone" not in " ".join(outcome.notes)


def test_check_names_each_fault_and_changes_nothing(tmp_path):
    tables = frames(5)
    tables["s4"] = as_table(pd.DataFrame({"age": np.arange(40.0)}), np.arange(40) % 2), None
    with Federation(tmp_path, tables) as federation:
        Relays(federation).cut("s0", "s1")
        federation.set_policy("s2", least_rows=10_000)
        federation.stop("s3")
        findings, firewall = check(Folder(federation.coordinator), make_job(topology="ring"), True)
    found = {finding.where: finding.text for finding in findings}
    assert found.keys() == {"s0-s1", "s2", "s3", "data"}
    assert "least_rows" in found["s2"] and "'dose' is at s0 but not at s4" in found["data"]
    assert sorted(firewall[0].neighbours) == ["s1", "s4"]
    assert not list(tmp_path.glob("*/run"))


def test_check_gives_each_ends_cause_for_a_dead_edge(federation):
    nowhere = free_address()
    federation.set_address("s0", "s1", nowhere)
    federation.set_address("s1", "s0", federation.addresses["s2"])
    (finding,), _ = check(Folder(federation.coordinator), make_job(), True)
    assert f"from s0, nothing listens at {nowhere}" in finding.text
    assert "from s1, another site answers" in finding.text


def test_a_wrong_address_or_authority_is_named_at_once(federation):
    folder = Folder(federation.coordinator)
    federation.set_address("coordinator", "s0", federation.addresses["s1"])
    with pytest.raises(DksvdError, match="s0: another site answers"):
        federation.train(**QUICK)
    stranger = Federation(federation.root / "other", federation.tables)
    roster = Folder(stranger.coordinator).roster()
    roster.replace(site=folder.roster().site[1:]).save(stranger.coordinator / "roster.toml")
    with pytest.raises(DksvdError, match="another authority"):
        stranger.train(**QUICK)
