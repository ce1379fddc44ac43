"""The relay's port: it accepts connections, and gives each a thread."""

import socket
import ssl
import threading
import time
from contextlib import suppress

import h11

from dksvd.base.errors import DksvdError
from dksvd.pki.folder import Folder
from dksvd.pki.roster import split_address
from dksvd.wire.relay import protocol
from dksvd.wire.relay.switchboard import Switchboard, Visitor, log

MAX_HANDSHAKES = 512
"""Connections that have yet to make a request. A further one ends the oldest, so that idle
strangers cannot keep members out."""

_BACKLOG = 4096
_PAUSE_SECONDS = 0.1  # when the process is out of files or threads


class RelayServer:
    def __init__(self, folder: Folder, listen: str) -> None:
        self._context = protocol.tls_context(folder, server=True)
        self._switchboard = Switchboard(folder)
        self._handshakes: dict[ssl.SSLSocket, None] = {}  # oldest first
        self._lock = threading.Lock()
        host, port = split_address(listen)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._port = socket.create_server(
                (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
            )
        except (OSError, ValueError):
            raise DksvdError(
                f"cannot listen on {listen}: the port is in use or needs a privilege, or the "
                "address is not this machine's; choose another with --listen"
            ) from None

    def serve_forever(self) -> None:
        with self._port:
            while True:
                try:
                    plain, _ = self._port.accept()
                    threading.Thread(target=self._serve, args=(plain,), daemon=True).start()
                except (OSError, RuntimeError) as error:
                    log.error("cannot accept", extra={"fields": {"cause": str(error)}})
                    time.sleep(_PAUSE_SECONDS)

    def _serve(self, plain: socket.socket) -> None:
        with plain, suppress(OSError, h11.ProtocolError):
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.settimeout(protocol.ANSWER_SECONDS)
            with self._context.wrap_socket(
                plain, server_side=True, do_handshake_on_connect=False
            ) as connection:
                self._switchboard.serve(self._greet(connection))

    def _greet(self, connection: ssl.SSLSocket) -> Visitor:
        with self._lock:
            if len(self._handshakes) >= MAX_HANDSHAKES:
                oldest = next(iter(self._handshakes))
                del self._handshakes[oldest]
                protocol.hang_up(oldest)
            self._handshakes[connection] = None
        try:
            connection.do_handshake()
            return Visitor(connection)
        except ssl.SSLCertVerificationError as error:
            log.warning("bad certificate", extra={"fields": {"cause": error.verify_message}})
            raise
        finally:
            with self._lock:
                self._handshakes.pop(connection, None)
