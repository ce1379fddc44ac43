"""A member's connections to the relay. Each fault is raised as a Diagnosis."""

import socket
import ssl
import threading
from base64 import b64decode
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryDirectory

import h11

from dksvd.pki.certificates import Identity
from dksvd.pki.folder import Folder
from dksvd.pki.roster import Member, Relay, split_address
from dksvd.wire.diagnosis import Diagnosis, peer_identity, require_pin
from dksvd.wire.relay import protocol
from dksvd.wire.relay.protocol import ANSWER_SECONDS, UPGRADE, into_tunnel
from dksvd.wire.relay.proxy import connect_through, proxy_url

_NEW_ROSTER = "give the relay the authority's current roster.toml"
_REFUSALS = {
    400: ("the relay speaks another protocol version", "install the same release", True),
    403: ("the relay does not admit this member", _NEW_ROSTER, True),
    404: ("the relay's roster does not list it", _NEW_ROSTER, True),
    429: ("the relay has too many connections to it", "wait for some to end", False),
    500: ("the relay cannot read its roster.toml", "see the relay's log", False),
    503: ("it is not connected to the relay", "start `dksvd serve` there, or see its log", False),
    504: ("it does not answer through the relay", "see that the daemon is not frozen", False),
}


@contextmanager
def request(
    folder: Folder, relay: Relay, path: str
) -> Iterator[tuple[ssl.SSLSocket, dict[bytes, bytes]]]:
    """The connection and the reply's headers, if the pinned relay grants the request."""
    http, (host, port) = h11.Connection(h11.CLIENT), split_address(relay.address)
    try:
        context = protocol.tls_context(folder, server=False)
        if url := proxy_url(relay.address):
            plain = connect_through(url, relay.address)
        else:
            plain = socket.create_connection((host, port), ANSWER_SECONDS)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with plain, context.wrap_socket(plain, server_hostname=host) as connection:
            require_pin(peer_identity(connection), relay.tls_key, "the relay's TLS key")
            head = h11.Request(
                method="GET", target=path, headers=[("host", relay.address), *UPGRADE]
            )
            connection.sendall(http.send(head) + http.send(h11.EndOfMessage()))
            connection.settimeout(2 * ANSWER_SECONDS)  # The relay itself may wait for a site.
            reply = protocol.next_event(http, connection)
            if not isinstance(reply, h11.InformationalResponse | h11.Response):
                raise ConnectionResetError
            if reply.status_code not in (101, 204):
                raise Diagnosis(*_REFUSALS.get(reply.status_code, _REFUSALS[400]))
            yield connection, dict(reply.headers)
    except (OSError, h11.ProtocolError) as error:
        raise _fault(error, f"the relay at {relay.address}") from None


def _fault(error: Exception, relay: str) -> Diagnosis:
    if isinstance(error, socket.gaierror):
        return Diagnosis(f"the name of {relay} does not resolve", "correct DNS, or set https_proxy")
    if isinstance(error, ConnectionRefusedError):
        return Diagnosis(f"{relay} is not running", "start `dksvd relay` there")
    if isinstance(error, ssl.SSLCertVerificationError):
        return Diagnosis(
            f"the certificate of {relay} is out of date or from another authority",
            "renew it, or exempt that address from TLS inspection",
            lasting=True,
        )
    if isinstance(error, ssl.SSLError | ConnectionError | h11.ProtocolError):
        return Diagnosis(f"the connection to {relay} broke", "see its log")
    return Diagnosis(
        f"{relay} does not answer", "allow outbound connections to it, or set https_proxy"
    )


def relay_fault(folder: Folder, relay: Relay) -> Diagnosis | None:
    try:
        with request(folder, relay, "/health"):
            return None
    except Diagnosis as diagnosis:
        return diagnosis


def call(folder: Folder, relay: Relay, site: Member) -> tuple[bytes, socket.socket]:
    """The site's certificate in PEM, and a tunnel to the site.

    The relay is not trusted with either: the certificate must hold the pinned key, and the site
    proves that it has that key in the handshake inside the tunnel.
    """
    with request(folder, relay, f"/call/{site.name}") as (connection, headers):
        try:
            identity = Identity.of(b64decode(headers[protocol.CERTIFICATE_HEADER.encode()]))
        except (KeyError, ValueError):
            raise Diagnosis(*_REFUSALS[400]) from None
        require_pin(identity, site.tls_key, "its TLS key at the relay")
        # gRPC would trust every certificate in the text, so only the checked one is kept.
        return identity.certificate, into_tunnel(connection)


def entrance(tunnel: socket.socket) -> str:
    """A gRPC target that leads into the tunnel, once. gRPC cannot be handed an open socket."""
    held = ExitStack()
    try:
        path = f"{held.enter_context(TemporaryDirectory(prefix='dksvd-'))}/tunnel"
        door = held.enter_context(socket.create_server(path, family=socket.AF_UNIX))
    except OSError:
        held.close()
        tunnel.close()
        raise Diagnosis("no socket can be made in the temporary folder", "check TMPDIR") from None
    door.settimeout(ANSWER_SECONDS)

    def admit() -> None:
        with tunnel, suppress(OSError):
            with held:
                local, _ = door.accept()
            protocol.forward(local, tunnel)

    threading.Thread(target=admit, daemon=True).start()
    return f"unix:{path}"
