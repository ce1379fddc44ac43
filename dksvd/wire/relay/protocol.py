"""What the relay and its members share.

Each connection to the relay begins with mutual TLS, in which both ends check the roster's pin, and
then carries one HTTP request:

    GET /health          204, if the relay admits the member.
    GET /listen          101. The relay then writes lines of tickets, one ticket for each call to
                         this site. An empty line is a heartbeat. The site asks for each line
                         with a newline of its own.
    GET /call/SITE       101 with the site's certificate, once the site has answered.
    GET /answer/TICKET   101, for the site that was given the ticket.

After a call or an answer has had its 101, both ends shut this outer TLS down. The connection is
then a tunnel, which carries the two members' own mutual TLS and nothing else. Encrypting and
framing that a second time would protect no more of it, and takes several times the CPU.
"""

import socket
import ssl
import threading
from contextlib import suppress
from functools import lru_cache

import h11

from dksvd.pki.folder import TLS_CERTIFICATE, TLS_KEY, Folder

UPGRADE = [("connection", "upgrade"), ("upgrade", "dksvd-relay/1")]
CERTIFICATE_HEADER = "site-certificate"
HEARTBEAT_SECONDS, HEARTBEAT_TIMEOUT_SECONDS = 4, 8
ANSWER_SECONDS = 5
"""For a handshake, and for a site to answer a call."""

# Both ends of a gRPC connection ping every few seconds, so a tunnel this quiet is dead.
_IDLE_SECONDS = 30
# All that is held for one direction of a tunnel. Past it, TCP makes the sender wait for the reader.
_BUFFER_BYTES = 2**17
_HEAD_BYTES = 2**14


@lru_cache(maxsize=16)
def tls_context(folder: Folder, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3  # which hides the certificates' names
    context.check_hostname = False  # The pin identifies the other end.
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=folder.authority.decode("ascii", "ignore"))
    context.load_cert_chain(folder.path / TLS_CERTIFICATE, folder.path / TLS_KEY)
    if server:
        context.num_tickets = 0  # No session is resumed.
    return context


def next_event(http: h11.Connection, connection: socket.socket) -> object:
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(connection.recv(_HEAD_BYTES))
    return event


def into_tunnel(connection: ssl.SSLSocket) -> socket.socket:
    """Shut the outer TLS down, and keep the TCP connection."""
    return socket.socket(fileno=connection.unwrap().detach())


def forward(a: socket.socket, b: socket.socket) -> None:
    """Copy bytes both ways until both directions have ended, and close the sockets."""
    with a, b:
        a.settimeout(_IDLE_SECONDS)
        b.settimeout(_IDLE_SECONDS)
        back = threading.Thread(target=_copy, args=(b, a), daemon=True)
        back.start()
        _copy(a, b)
        back.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    buffer = memoryview(bytearray(_BUFFER_BYTES))
    try:
        while count := source.recv_into(buffer):
            sink.sendall(buffer[:count])
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        hang_up(source)
        hang_up(sink)


def hang_up(connection: socket.socket) -> None:
    """Wake whichever thread waits on the connection. That thread closes it."""
    with suppress(OSError):
        # SSLSocket's own shutdown would drop the TLS state under that thread.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
