"""Training through `dksvd relay`, on loopback. .ci/firewalls has real firewalls and a proxy."""

import json
import shutil

import psutil
import pytest

from benchmarks.daemons import Federation, dksvd, free_address
from dksvd.base.errors import DksvdError
from dksvd.pki.folder import Folder
from dksvd.wire.relay import client
from dksvd_cli.main import main
from dksvd_cli.provisioning import provision
from tests.samples import QUICK, blobs, site_tables


def federation_with(root, dialling_out, sites=3):
    return Federation(root, site_tables(*blobs(), sites), dialling_out)


def run(*words):
    return main(list(map(str, words)))


@pytest.fixture
def relayed_calls(monkeypatch):
    """The caller and the site of each tunnel."""
    calls, call = [], client.call

    def noting(folder, relay, site):
        tunnel = call(folder, relay, site)
        calls.append((folder.name, site.name))
        return tunnel

    monkeypatch.setattr(client, "call", noting)
    return calls


def listening_ports():
    return {c.laddr for c in psutil.Process().net_connections("inet") if c.status == "LISTEN"}


def test_sites_without_a_port_train_and_survive_the_loss_of_the_relay(tmp_path):
    before, told = listening_ports(), []
    with federation_with(tmp_path, ["s0", "s1", "s2"]) as sites:
        sites.wait_until_idle()
        assert listening_ports() <= before
        for site in sites.tables:
            sites.set_policy(site, least_protection="none")
        calm = sites.train(**QUICK, protection="none")

        def lose_it(progress):
            if progress.step == 4 and not told:
                sites.stop_relay()

        def bring_it_back(notice):
            told.append(notice)
            if "start `dksvd relay`" in notice and sites.relay.poll() is not None:
                sites.start_relay()

        outcome = sites.train(**QUICK, protection="none", on_progress=lose_it, tell=bring_it_back)
    assert (calm.run.recoveries, outcome.run.recoveries >= 1) == (0, True)
    assert outcome.model.fingerprint == calm.model.fingerprint


def test_the_relay_carries_only_what_cannot_go_directly(tmp_path, relayed_calls, monkeypatch):
    # On a busy machine the direct route must not lose by being slow.
    for wait in "_DIRECT_SECONDS", "_DIRECT_LINK_SECONDS", "_SECOND_CALLER_SECONDS":
        monkeypatch.setattr(f"dksvd.wire.channels.{wait}", 60)
    with federation_with(tmp_path, ["s0", "s2"], sites=4) as sites:
        assert sites.train(**QUICK).model
    assert set(relayed_calls) == {("coordinator", "s0"), ("coordinator", "s2"), ("s0", "s2")}


def test_an_address_that_does_not_work_falls_back_on_the_relay(tmp_path, relayed_calls):
    with federation_with(tmp_path, ["s0"]) as sites:
        for member in "coordinator", "s0":
            sites.set_address(member, "s1", free_address())
        assert sites.train(**QUICK).run.recoveries == 0
        nowhere = free_address()
        sites.set_address("s1", "s1", nowhere)
        assert run("status", tmp_path / "s1") == 0
        assert run("status", tmp_path / "s1", "--at", nowhere) == 1
    assert {"coordinator-s1", "s0-s1"} <= {"-".join(sorted(call)) for call in relayed_calls}


def test_check_and_status_know_of_the_relay(tmp_path, capsys):
    with federation_with(tmp_path, ["s0", "s1"]) as sites:
        sites.wait_until_idle()
        assert run("check", sites.coordinator) == 0
        table = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
        assert ["s0", "none"] in table and ["relay", sites.relay_address] in table
        assert run("status", tmp_path / "s0") == 0
        assert f"relay at {sites.relay_address} answers" in capsys.readouterr().out

        sites.stop("s1")
        with pytest.raises(DksvdError, match="s1: it is not connected to the relay"):
            sites.train(**QUICK, wait=0)

        sites.relay.terminate()
        assert sites.relay.wait() == 0
        assert run("status", sites.coordinator, "--json") == 1
        status = json.loads(capsys.readouterr().out)
        assert "start `dksvd relay`" in status["relay"]["fault"]
        assert "fault" in status["sites"]["s0"] and "fault" not in status["sites"]["s2"]
        assert run("check", sites.coordinator, "--json") == 1
        assert json.loads(capsys.readouterr().out)["findings"][0]["where"] == "relay"


def test_provision_adds_and_moves_a_relay_and_keeps_every_key(tmp_path):
    provision(tmp_path, {"a": "a.example:1"})
    for path in tmp_path.glob("*/roster.toml"):
        path.write_text(path.read_text().replace("version = 2", "version = 1"))
    assert provision(tmp_path, {"b": None}, "relay.example:443") == ["relay", "b"]
    keys = {path: path.read_bytes() for path in tmp_path.glob("*/*.key")}
    assert provision(tmp_path, {"a": None, "c": None}, "other.example:443") == ["c"]
    assert all(path.read_bytes() == key for path, key in keys.items())
    assert len({path.read_text() for path in tmp_path.glob("*/roster.toml")}) == 1
    roster = Folder(tmp_path / "relay", "relay").roster()
    assert (roster.version, roster.relay.address) == (2, "other.example:443")
    assert roster.addresses == dict.fromkeys("abc")
    assert [path.name for path in tmp_path.glob("relay/*.key")] == ["tls.key"]


def test_a_relay_and_a_site_without_an_address_enrol_with_their_own_keys(tmp_path, capsys):
    def enrol(member, folder):
        assert run("request", member, "--out", folder) == 0
        return run("sign", tmp_path / "authority", folder / "request.toml", "--out", folder)

    provision(tmp_path, {})
    assert enrol("north", tmp_path / "north") == 1
    assert "needs a relay first" in capsys.readouterr().err
    assert enrol("relay=relay.example:443", tmp_path / "relay") == 0
    assert enrol("north", tmp_path / "north") == 0
    assert enrol("relay=relay.example:443", tmp_path / "second") == 1
    roster = Folder(tmp_path / "north").roster()
    assert roster.addresses == {"north": None}
    assert roster.relay.tls_key == Folder(tmp_path / "relay", "relay").identity.tls_key


def test_an_older_site_called_relay_stays_a_site(tmp_path):
    provision(tmp_path, {"old": "a.example:1"})
    shutil.move(tmp_path / "old", tmp_path / "relay")
    assert run("request", "relay=a.example:2", "--out", tmp_path / "relay") == 0
    request = tmp_path / "relay/request.toml"
    assert run("sign", tmp_path / "authority", request, "--out", tmp_path / "relay") == 0
    provision(tmp_path, {"relay": "a.example:3"})
    assert Folder(tmp_path / "relay", "site").roster().addresses["relay"] == "a.example:3"
    with pytest.raises(DksvdError, match="cannot be called 'relay'"):
        provision(tmp_path, {}, "relay.example:443")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--site a", "give it a --relay"),
        ("--site a.example:7000", "is not NAME or NAME=HOST:PORT"),
        ("--site relay=a.example:1", "cannot be called"),
        ("--site a --relay 0.0.0.0:443", "cannot be dialled"),
        ("--site a=a.example:1 --relay a.example:1", "a site and the relay"),
    ],
)
def test_provision_names_a_fault_before_it_writes(tmp_path, capsys, words, cause):
    assert run("provision", *words.split(), "--out", tmp_path / "out") == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_relay_wants_its_own_folder(tmp_path):
    provision(tmp_path, {"a": None}, free_address())
    assert "a site's folder, not a relay's" in dksvd("relay", tmp_path / "a").stderr
