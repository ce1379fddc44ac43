"""Whom the relay admits, whom its members accept, and its limits."""

import socket
import threading
from contextlib import ExitStack, suppress

import psutil
import pytest

from benchmarks.daemons import Federation, free_address, wait_until
from dksvd.pki import certificates
from dksvd.pki.folder import ROSTER, Folder, read_key, write_key
from dksvd.pki.roster import split_address
from dksvd.wire.diagnosis import Diagnosis
from dksvd.wire.relay import client
from dksvd.wire.relay.listener import Listener
from dksvd.wire.relay.server import MAX_HANDSHAKES
from dksvd.wire.relay.switchboard import MAX_TUNNELS_PER_PAIR, log
from dksvd_cli.provisioning import provision


class Members(Federation):
    """A relay, and folders with no daemon. The test itself takes the calls to s0."""

    def __init__(self, root, held):
        super().__init__(root, dict.fromkeys(["s0", "s1"]), dialling_out=["s0", "s1"])
        self.held, self.pinned = held, Folder(self.coordinator).roster().relay
        self.start_relay()
        held.callback(self.stop_relay)
        listener = Listener(Folder(root / "s0"), log)
        self.door = held.enter_context(socket.create_server(listener.path, family=socket.AF_UNIX))
        listener.start()
        held.callback(listener.stop)
        wait_until(lambda: '"connected"' in (root / "relay.log").read_text())

    def tunnel(self, caller):
        """Both ends of a new tunnel to s0."""
        _, near = client.call(Folder(self.root / caller), self.pinned, self.member("s0"))
        return self.held.enter_context(near), self.held.enter_context(self.door.accept()[0])

    def fault(self, folder):
        return str(client.relay_fault(folder, self.pinned) or "")

    def reissued(self, name, key):
        """A folder with a certificate that the federation's authority has signed."""
        provision(self.root / "spare", {})
        path, authority = self.root / "spare/coordinator", self.root / "authority"
        write_key(path / "tls.key", key)
        certificate = certificates.issue(read_key(authority / "ca.key"), name, key.public_key(), 1)
        (path / "tls.crt").write_bytes(certificate)
        (path / "ca.crt").write_bytes((authority / "ca.crt").read_bytes())
        return Folder(path)


@pytest.fixture
def members(tmp_path):
    with ExitStack() as held:
        yield Members(tmp_path, held)


def test_only_pinned_keys_are_admitted_and_each_under_its_own_name(members):
    assert members.fault(Folder(members.root / "s1")) == ""
    for key in certificates.new_key(), read_key(members.root / "s1/tls.key"):
        assert "does not admit" in members.fault(members.reissued("s0", key))

    provision(members.root / "elsewhere", {})
    foreign = Folder(members.root / "elsewhere/coordinator")
    foreign.authority = Folder(members.coordinator).authority
    assert "broke" in members.fault(foreign)
    wait_until(lambda: "bad certificate" in (members.root / "relay.log").read_text())

    for member, path in [("coordinator", "/listen"), ("s1", "/answer/0"), ("s1", "/call/nobody")]:
        folder = Folder(members.root / member)
        with pytest.raises(Diagnosis), client.request(folder, members.pinned, path):
            pass
    # The name in a request counts for nothing, so s0 still gets its calls.
    with client.request(Folder(members.root / "s1"), members.pinned, "/listen/s0"):
        near, far = members.tunnel("coordinator")
    near.sendall(b"!")
    assert far.recv(1) == b"!"


def test_members_accept_only_the_pinned_relay_and_the_pinned_site(members):
    folder, other = Folder(members.coordinator), members.member("s1").tls_key
    fault = client.relay_fault(folder, members.pinned.replace(tls_key=other))
    assert "the relay's TLS key is not the one in roster.toml" in str(fault)
    with pytest.raises(Diagnosis, match="its TLS key at the relay is not the one"):
        client.call(folder, members.pinned, members.member("s0").replace(tls_key=other))


def test_a_removed_member_can_neither_call_nor_be_called(members):
    path, roster = members.root / "relay" / ROSTER, Folder(members.coordinator).roster()
    roster.replace(site=roster.site[1:]).save(path)
    assert "does not admit" in members.fault(Folder(members.root / "s0"))
    with pytest.raises(Diagnosis, match="does not list it"):
        members.tunnel("s1")
    path.write_text("[[")
    assert "cannot read its roster" in members.fault(Folder(members.root / "s1"))
    roster.save(path)
    assert members.tunnel("s1")


def test_a_slow_reader_holds_up_its_sender_and_loses_nothing(members):
    (near, far), relay = members.tunnel("s1"), psutil.Process(members.relay.pid)
    before, sent, block = relay.memory_info().rss, 0, bytes(2**20)
    near.settimeout(0.5)
    with pytest.raises(TimeoutError):
        while sent < 2**28:
            sent += near.send(block)
    assert relay.memory_info().rss < before + 2**22
    assert members.tunnel("coordinator")
    near.shutdown(socket.SHUT_WR)
    assert sum(map(len, iter(lambda: far.recv(2**20), b""))) == sent


def test_one_pair_cannot_take_all_tunnels_nor_idle_strangers_all_handshakes(members):
    tunnels = [members.tunnel("s1") for _ in range(MAX_TUNNELS_PER_PAIR)]
    with pytest.raises(Diagnosis, match="too many connections"):
        members.tunnel("s1")
    for _ in range(MAX_HANDSHAKES + 1):
        members.held.enter_context(socket.create_connection(split_address(members.relay_address)))
    assert members.tunnel("coordinator")
    for end in tunnels[0]:
        end.close()

    def has_room():
        with suppress(Diagnosis):
            return members.tunnel("s1")

    wait_until(has_room)


@pytest.mark.parametrize(
    ("url", "reply", "cause"),
    [
        ("http://me:hush%40@{}", b"HTTP/1.1 407 hush@\r\n\r\n", "wants a user and password"),
        ("me:hush%40@{}", b"HTTP/1.1 403 hush@\r\n\r\n", "(HTTP 403)"),
        ("http://me:hush%40@{}", b"hush@\r\n\r\n", "does not answer"),
        ("http://me:hush/@{}", None, "percent-encode"),
        ("http://me:1#hush@{}", None, "percent-encode"),
        ("socks5://me:hush@{}", None, "is not http://"),
    ],
)
def test_a_proxy_fault_is_named_without_its_password(tmp_path, monkeypatch, url, reply, cause):
    provision(tmp_path, {"s0": None}, free_address())
    folder, address, asked = Folder(tmp_path / "coordinator"), free_address(), []
    relay = folder.roster().relay

    def answer():
        with proxy.accept()[0] as connection:
            asked.append(connection.recv(4096))
            connection.sendall(reply)

    monkeypatch.setenv("https_proxy", url.format(address))
    monkeypatch.setenv("no_proxy", "other.example")
    with socket.create_server(split_address(address)) as proxy:
        if reply:
            threading.Thread(target=answer, daemon=True).start()
        fault = str(client.relay_fault(folder, relay))
    assert cause in fault and "hush" not in fault and address not in fault
    if reply:
        assert asked[0].startswith(f"CONNECT {relay.address} ".encode())
        assert b"Basic bWU6aHVzaEA=" in asked[0]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert "is not running" in str(client.relay_fault(folder, relay))
