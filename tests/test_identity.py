"""Strangers, impostors and damaged frames are refused, and the daemon keeps serving."""

import shutil
from contextlib import suppress
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.daemons import dksvd, free_address
from coordinator.conductor import join_command
from coordinator.journal import Journal
from coordinator.preflight import check
from dksvd.aggregation.contribution import Kind
from dksvd.aggregation.masks import Masks
from dksvd.aggregation.mixing import Exchange
from dksvd.base.errors import DksvdError
from dksvd.methods import make_job
from dksvd.pki import certificates
from dksvd.pki.folder import Folder, read_key, write_key
from dksvd.wire import channels
from dksvd.wire.channels import dial
from dksvd.wire.v1 import site_pb2 as pb
from dksvd.wire.v1.site_pb2_grpc import SiteStub
from dksvd_cli.provisioning import provision
from site_server.daemon import Daemon
from site_server.dataset import Dataset
from site_server.host import Host
from site_server.links import LinkFailure, Links
from site_server.service import SiteService
from tests.samples import QUICK, blobs, site_tables

DENIED, UNAVAILABLE = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAVAILABLE


def code_of(federation, folder, call):
    """How s0 answers a call made with a folder's certificate."""
    with dial(folder, federation.member("s0")) as channel:
        with pytest.raises(grpc.RpcError) as refusal:
            call(SiteStub(channel))
        return refusal.value.code()


def steer(stub):
    return list(stub.Steer(iter([pb.Command(join=pb.Join())]), timeout=20))


def reissued(federation, member, name=None, days=1, key=None):
    """A member's folder with another certificate from the federation's own authority."""
    folder = Folder(federation.root / member)
    if key:
        write_key(federation.root / "other.key", key)
        folder.key = (federation.root / "other.key").read_bytes()
    public = (key or read_key(folder.path / "tls.key")).public_key()
    authority = read_key(federation.root / "authority" / "ca.key")
    folder.certificate = certificates.issue(authority, name or member, public, days)
    return folder


def edit_roster(folder, change):
    change(Folder(folder).roster()).save(folder / "roster.toml")


def test_only_the_pinned_coordinator_steers(federation, tmp_path):
    provision(tmp_path / "elsewhere", federation.addresses)
    foreign, bare = Folder(tmp_path / "elsewhere/coordinator"), Folder(federation.coordinator)
    foreign.authority, bare.key, bare.certificate = bare.authority, None, None
    callers = [
        (bare, UNAVAILABLE),
        (foreign, UNAVAILABLE),
        (reissued(federation, "coordinator", days=-1), UNAVAILABLE),
        (Folder(federation.root / "s1"), DENIED),
        (reissued(federation, "s1", name="coordinator"), DENIED),
        (reissued(federation, "coordinator", key=certificates.new_key()), DENIED),
    ]
    assert [code_of(federation, folder, steer) for folder, _ in callers] == [c for _, c in callers]
    assert sum(entry["event"] == "denied" for entry in federation.audit("s0")) == 3
    assert federation.train(**QUICK).model


@pytest.fixture
def calls_to_impostor(federation, monkeypatch):
    """At s1's address is a daemon with a new key that the CA signed. Lists the calls it gets."""
    calls, caller = [], SiteService._caller
    folder = reissued(federation, "s1", key=certificates.new_key())

    def noting(self, context, call, *rest):
        if self.host.folder is folder:
            calls.append(call)
        return caller(self, context, call, *rest)

    monkeypatch.setattr(SiteService, "_caller", noting)
    federation.stop("s1")
    federation.running["s1"] = Daemon(
        Host(folder, Dataset.of(*federation.tables["s1"])), federation.addresses["s1"]
    )
    return calls


def test_no_call_goes_to_a_key_that_is_not_in_the_roster(federation, calls_to_impostor):
    cause = "is not the one in roster.toml"
    with pytest.raises(DksvdError, match=f"s1: the TLS key .* {cause}.*new roster"):
        federation.train(**QUICK)
    (finding,), _ = check(Folder(federation.coordinator), make_job(), True)
    assert finding.where == "s1" and cause in finding.text
    assert cause in str(federation.statuses()["s1"])
    assert calls_to_impostor == []


def test_the_pin_holds_on_the_connection_that_carries_the_call(
    federation, calls_to_impostor, monkeypatch
):
    """As if the true site had answered the first handshake, and the impostor gRPC's."""
    genuine = Folder(federation.root / "s1").certificate
    monkeypatch.setattr(channels, "pinned_certificate", lambda folder, site: genuine)
    assert "is not the one in roster.toml" in str(federation.statuses()["s1"])
    assert calls_to_impostor == []


def test_a_site_does_not_dial_a_neighbour_whose_key_is_not_in_its_roster(
    federation, calls_to_impostor
):
    key = federation.running["s1"]._service.host.folder.certificate
    pin = certificates.Identity.of(key).tls_key
    genuine = Folder(federation.coordinator).roster()
    edit_roster(federation.coordinator, lambda r: r.including(r.site[1].replace(tls_key=pin)))
    with pytest.MonkeyPatch.context() as patch:  # a coordinator that overlooks the other rosters
        digest = genuine.digest(federation.addresses)
        patch.setattr(type(genuine), "digest", lambda roster, sites: digest)
        patch.setattr("coordinator.conductor._FRUITLESS_ATTEMPTS", 1)
        with pytest.raises(DksvdError, match="no link on s0-s1"):
            federation.train(**QUICK, wait=0)
    assert calls_to_impostor == ["Steer"]


def test_only_a_neighbour_in_the_plan_sends_frames_and_only_as_itself(federation):
    codes = []

    def intrude(progress):
        if progress.step != 3:
            return
        links = federation.running["s0"]._service._attempt.links
        greeting = pb.Frame(
            run=links.run, attempt=links.attempt, proof=links._masks.proof("s1", "dial s1")
        )
        for folder, frame in [
            (Folder(federation.root / "s2"), greeting),  # a member, but no neighbour
            (reissued(federation, "s2", name="s1"), greeting),
            (Folder(federation.coordinator), greeting),
            (Folder(federation.root / "s1"), pb.Frame(run=links.run, attempt=links.attempt)),
            (Folder(federation.root / "s1"), pb.Frame(run="old", proof=greeting.proof)),
        ]:
            codes.append(code_of(federation, folder, lambda s, f=frame: next(s.Link(iter([f])))))

    outcome = federation.train(**QUICK, topology="line", on_progress=intrude)
    assert codes == [DENIED] * 5
    assert outcome.run.recoveries == 0


def test_a_removed_site_is_refused_without_a_restart(federation):
    edit_roster(federation.root / "s0", lambda roster: roster.replace(site=roster.site[:2]))
    link = lambda stub: next(stub.Link(iter([pb.Frame()])))  # noqa: E731
    assert code_of(federation, Folder(federation.root / "s2"), link) == DENIED
    with pytest.raises(DksvdError, match="s0: 's2' is not in its roster"):
        federation.train(**QUICK)


def test_a_swapped_mask_key_is_named(federation):
    other = X25519PrivateKey.generate().public_key().public_bytes_raw().hex()
    before = Folder(federation.root / "s1").roster()
    edit_roster(federation.root / "s1", lambda r: r.including(r.site[2].replace(mask_key=other)))
    with pytest.raises(DksvdError, match=r"s1: its roster\.toml has other keys"):
        federation.train(**QUICK)
    before.save(federation.root / "s1" / "roster.toml")
    assert federation.train(**QUICK).model


def test_a_site_joins_with_its_own_key_and_renews_without_a_roster_edit(federation):
    root, address = federation.root, free_address()
    request = "request", f"new={address}", "--out", root / "new"
    sign = "sign", root / "authority", root / "new/request.toml", "--out", root / "reply"
    keys = {path: path.read_bytes() for path in root.glob("*/*.key")}
    rosters = []
    for _ in range(2):
        assert dksvd(*request).returncode == 0
        assert b"PRIVATE" not in (root / "new/request.toml").read_bytes()
        assert dksvd(*sign).returncode == 0
        shutil.copytree(root / "reply", root / "new", dirs_exist_ok=True)
        rosters.append((root / "authority/roster.toml").read_text())
    assert rosters[0] == rosters[1]
    for member in "coordinator", *federation.tables:
        (root / member / "roster.toml").write_text(rosters[0])
    federation.tables["new"], federation.addresses["new"] = site_tables(*blobs(), 1)["s0"], address
    federation.start("new")
    assert len(federation.train(**QUICK).run.sites) == 4
    assert all(path.read_bytes() == key for path, key in keys.items())
    assert all(path.stat().st_mode & 0o077 == 0 for path in root.glob("*/*.key"))
    assert [path.parent.name for path in root.glob("*/ca.key")] == ["authority"]


def test_health_answers_and_a_second_daemon_cannot_share_the_port(federation, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://{free_address()}")
    with dial(Folder(federation.coordinator), federation.member("s0")) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), timeout=9
        )
    assert reply.status == reply.SERVING
    with pytest.raises(DksvdError, match="port is in use"):
        Daemon(
            Host(Folder(federation.root / "s1"), Dataset.of(*federation.tables["s1"])),
            federation.addresses["s0"],
        )


def test_commands_out_of_order_are_refused(federation):
    join = join_command(Journal.begin(make_job(), federation.addresses, True))
    commands = [pb.Command(join=join), pb.Command(finish=pb.Finish(send_model=True))]
    with dial(Folder(federation.coordinator), federation.member("s0")) as channel:
        *_, last = SiteStub(channel).Steer(iter(commands), timeout=20)
        join.protocol += 1
        (other,) = SiteStub(channel).Steer(iter([pb.Command(join=join)]), timeout=20)
    assert "out of order" in last.failure.text
    assert "speaks protocol" in other.failure.text


DAMAGES = {
    "replayed": lambda frame: [frame, frame],
    "oversized": lambda frame: [pb.Frame(**fields(frame) | {"chunk": bytes(2**21)})],
    "truncated": lambda frame: [pb.Frame(**fields(frame) | {"chunk": frame.chunk[:-3]})],
    "misshapen": lambda frame: [pb.Frame(**fields(frame) | {"size": 2**40})],
    "of another step": lambda frame: [pb.Frame(**fields(frame) | {"step": frame.step + 1})],
}


def fields(frame):
    return {field.name: value for field, value in frame.ListFields()}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_frame_ends_the_attempt_and_not_the_run(federation, damage):
    for site in federation.tables:
        federation.set_policy(site, least_protection="none")
    settings, told = QUICK | {"protection": "none"}, []

    def tamper(progress):
        if progress.step == 4 and not told:
            links = federation.running["s1"]._service._attempt.links
            honest = links._outbox["s0"]

            class Tampering:
                def put(self, frame):
                    for sent in DAMAGES[damage](frame):
                        honest.put(sent)

            links._outbox["s0"] = Tampering()

    outcome = federation.train(**settings, on_progress=tamper, tell=told.append)
    assert outcome.run.recoveries == 1
    assert any("s1 sent" in entry.get("reason", "") for entry in federation.audit("s0"))
    assert outcome.model.fingerprint == federation.train(**settings).model.fingerprint


@given(st.integers(0, 200), st.integers(1, 255), st.integers(0, 3))
def test_a_frame_with_any_byte_changed_gives_a_vector_of_the_right_size_or_a_refusal(at, flip, cut):
    key = X25519PrivateKey.from_private_bytes(bytes(range(32)))
    masks = Masks("a", key, {"b": key.public_key().public_bytes_raw()}, b"")
    links, frames, own = (
        Links("a", {"b"}, "run", b"attempt", masks, None),
        SimpleQueue(),
        np.arange(4),
    )
    frame = pb.Frame(
        run="run",
        attempt=b"attempt",
        sequence=1,
        step=7,
        kind="ATOMS",
        size=32,
        chunk=own.tobytes(),
    )
    content = bytearray(frame.SerializeToString())
    content[at % len(content)] ^= flip
    try:
        frame = pb.Frame.FromString(bytes(content[: len(content) - cut]))
    except Exception:
        return  # gRPC would refuse it in the same way
    frames.put(frame)
    links.answer("b", pb.Frame(proof=masks.proof("b", "dial b")), iter(frames.get, None))
    with suppress(LinkFailure):
        (vector,) = links.exchange(Exchange(Kind.ATOMS, own, (), ("b",)), 7)
        assert (vector.shape, frame.step, frame.attempt) == (own.shape, 7, b"attempt")
    frames.put(None)


@pytest.mark.parametrize(
    ("site", "cause"),
    [("a=0.0.0.0:7000", "cannot be dialled"), ("../a=h:1", "no site name"), ("a=::1:7000", "IPv6")],
)
def test_provision_names_a_bad_site(tmp_path, site, cause):
    result = dksvd("provision", "--site", site, "--out", tmp_path / "out")
    assert result.returncode == 1 and cause in result.stderr and not (tmp_path / "out").exists()


def test_any_host_name_or_address_can_be_provisioned(tmp_path):
    addresses = {"A_" * 32: f"{'x' * 60}.{'y' * 60}.example:1", "b": "[::1]:2", "c": "127.0.0.1:3"}
    provision(tmp_path, addresses)
    assert Folder(tmp_path / ("A_" * 32)).roster().addresses == addresses


def test_running_an_interrupted_provision_again_finishes_it(tmp_path, monkeypatch):
    provision(tmp_path, {"a": "127.0.0.1:1"})
    more = {"b": "127.0.0.1:2", "c": "127.0.0.1:3"}

    def stop_at_c(path, text):
        if path.parent.name == "c":
            raise KeyboardInterrupt
        path.write_text(text)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dksvd.pki.roster.write_atomically", stop_at_c)
        provision(tmp_path, more)
    provision(tmp_path, more)
    (roster,) = {Folder(tmp_path / name).roster() for name in ("a", "b", "c", "coordinator")}
    assert roster.addresses == {"a": "127.0.0.1:1"} | more
