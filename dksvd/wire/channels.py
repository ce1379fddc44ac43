"""The one place where channels and servers get their options. Misspelt ones pass in silence."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

import grpc

from dksvd.pki.certificates import tls_name
from dksvd.pki.folder import Folder
from dksvd.pki.roster import Member, Relay, Roster
from dksvd.wire.diagnosis import Diagnosis, pinned_certificate
from dksvd.wire.relay import client

PROTOCOL = 3
CHUNK_BYTES = 2**20
CONNECT_SECONDS = 5
PING_SECONDS, PING_TIMEOUT_SECONDS = 4, 8
"""A frozen peer or a cut link is noticed within their sum. gRPC's own threads answer pings, so a
site that is busy computing is not taken for dead."""

# With a relay at hand, a firewall that drops packets in silence is waited for no longer than this.
_DIRECT_SECONDS = 2
# A site with an address leaves a neighbour this long to dial it, before it turns to the relay.
_DIRECT_LINK_SECONDS = 1.5
# One tunnel serves both ends, so the second by name calls only if the first seems unable to.
_SECOND_CALLER_SECONDS = 3.5

_BOTH_ENDS = [
    ("grpc.keepalive_time_ms", 1000 * PING_SECONDS),
    ("grpc.keepalive_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # Vectors and models go in chunks. This much is for the plan of a thousand sites.
    ("grpc.max_receive_message_length", 64 * 2**20),
    # A whole vector may be in flight at once, without a round trip to widen the window.
    ("grpc.http2.lookahead_bytes", 8 * CHUNK_BYTES),
]
SERVER_OPTIONS = [
    *_BOTH_ENDS,
    # Or a second daemon would share the port and take some of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
]
_CLIENT_OPTIONS = [
    *_BOTH_ENDS,
    # http_proxy and https_proxy would capture even 127.0.0.1.
    ("grpc.enable_http_proxy", 0),
    # Each attempt has a channel of its own, so none inherits a backoff or an old DNS answer.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", 1000 * CONNECT_SECONDS),  # really the connect timeout
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.enable_retries", 0),
]


def dial(folder: Folder, site: Member, relay: Relay | None = None) -> grpc.Channel:
    """A channel that accepts only the site's pinned key: direct if that works, or else relayed.

    Raises a Diagnosis if there is none.
    """
    if relay is None:
        return _channel(folder, site, pinned_certificate(folder, site))
    if site.address is None:
        return _relayed(folder, site, relay)
    probe = _probe(folder, site)
    if certificate := _ready(probe):
        return _channel(folder, site, certificate)
    try:
        return _relayed(folder, site, relay)
    except Diagnosis as relayed:
        if not isinstance(direct := probe.exception(), Diagnosis):
            return _channel(folder, site, probe.result())
        cause = f"{direct.cause}, and {relayed.cause}"
        fix = relayed.fix if direct.fix in relayed.fix else f"{direct.fix}, or {relayed.fix}"
        raise Diagnosis(cause, fix, direct.lasting and relayed.lasting) from None


def neighbour_dialler(folder: Folder, roster: Roster) -> Callable[[str], grpc.Channel]:
    """For the links of one attempt, which both ends dial again and again until one is up.

    A link carries vectors both ways, so it is direct if either end can reach the other.
    """
    members, relay, began = roster.members, roster.relay, time.monotonic()
    shut: set[str] = set()  # peers whose address has failed

    def relay_delay(peer: Member) -> float:
        if folder.name > peer.name:
            return _SECOND_CALLER_SECONDS
        return _DIRECT_LINK_SECONDS if members[folder.name].address else 0

    def dial_neighbour(name: str) -> grpc.Channel:
        peer = members[name]
        if relay is None:
            return dial(folder, peer)
        if peer.address and name not in shut:
            if certificate := _ready(_probe(folder, peer)):
                return _channel(folder, peer, certificate)
            shut.add(name)
        elif time.monotonic() >= began + relay_delay(peer):
            try:
                return _relayed(folder, peer, relay)
            except Diagnosis:
                shut.discard(name)
                raise
        raise Diagnosis("it is not reached directly", "wait for it to dial")

    return dial_neighbour


def _probe(folder: Folder, site: Member) -> Future[bytes]:
    """The certificate at the site's address. If that is slow to come, the future is not done."""
    probe: Future[bytes] = Future()

    def fetch() -> None:
        try:
            probe.set_result(pinned_certificate(folder, site))
        except Exception as error:
            probe.set_exception(error)

    threading.Thread(target=fetch, daemon=True).start()
    wait([probe], _DIRECT_SECONDS)
    return probe


def _ready(probe: Future[bytes]) -> bytes | None:
    return probe.result() if probe.done() and not probe.exception() else None


def _relayed(folder: Folder, site: Member, relay: Relay) -> grpc.Channel:
    certificate, tunnel = client.call(folder, relay, site)
    return _channel(folder, site, certificate, client.entrance(tunnel))


def _channel(folder: Folder, site: Member, root: bytes, target: str = "") -> grpc.Channel:
    """gRPC cannot pin a key, so the site's own certificate, and not the CA's, is its only root."""
    credentials = grpc.ssl_channel_credentials(root, folder.key, folder.certificate)
    options = [*_CLIENT_OPTIONS, ("grpc.default_authority", tls_name(site.name))]
    return grpc.secure_channel(target or f"dns:///{site.address}", credentials, options)


def server_credentials(folder: Folder) -> grpc.ServerCredentials:
    pair = folder.key, folder.certificate
    return grpc.ssl_server_credentials([pair], folder.authority, require_client_auth=True)
