"""How a site takes calls through the relay."""

import logging
import socket
import ssl
import threading
from contextlib import suppress
from tempfile import TemporaryDirectory

from dksvd.base.errors import DksvdError
from dksvd.pki.folder import Folder
from dksvd.pki.roster import Relay
from dksvd.wire.diagnosis import Diagnosis
from dksvd.wire.relay import protocol
from dksvd.wire.relay.client import request

_RETRY_SECONDS = 0.5
_REFUSED_RETRY_SECONDS = 15  # A wrong password that is sent too often may lock its account.
_MAX_LINE_BYTES = 2**20
_MAX_CALLS = 2048  # so that not even the relay can make a site start threads without end


class Listener:
    """Keeps a connection to the relay, and leads each call to a Unix socket that gRPC serves."""

    def __init__(self, folder: Folder, log: logging.Logger) -> None:
        self._folder, self._log = folder, log
        self._private = TemporaryDirectory(prefix="dksvd-")
        self.path = f"{self._private.name}/site"
        self._stopped = threading.Event()
        self._connection: ssl.SSLSocket | None = None
        self._room = threading.Semaphore(_MAX_CALLS)
        self._last_fault = ""

    def start(self) -> None:
        threading.Thread(target=self._keep_listening, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        if self._connection:
            protocol.hang_up(self._connection)
        self._private.cleanup()

    def _keep_listening(self) -> None:
        pause = 0.0
        while not self._stopped.wait(pause):
            pause = _RETRY_SECONDS
            try:
                if relay := self._folder.roster().relay:  # read anew: the relay may have moved
                    self._listen(relay)
            except (Diagnosis, DksvdError, OSError) as fault:
                if isinstance(fault, Diagnosis) and fault.lasting:
                    pause = _REFUSED_RETRY_SECONDS
                if str(fault) != self._last_fault and not self._stopped.is_set():
                    self._log.warning("no relay", extra={"fields": {"cause": str(fault)}})
                self._last_fault = str(fault)

    def _listen(self, relay: Relay) -> None:
        with (
            request(self._folder, relay, "/listen") as (connection, _),
            connection.makefile("rb") as lines,
        ):
            self._connection, self._last_fault = connection, ""
            self._log.info("relay connected", extra={"fields": {"relay": relay.address}})
            connection.settimeout(protocol.HEARTBEAT_SECONDS + protocol.HEARTBEAT_TIMEOUT_SECONDS)
            while not self._stopped.is_set():
                connection.sendall(b"\n")
                if not (line := lines.readline(_MAX_LINE_BYTES)):
                    raise ConnectionResetError
                for ticket in line.split():
                    if ticket.isalnum() and self._room.acquire(blocking=False):
                        call = relay, ticket.decode()
                        threading.Thread(target=self._answer, args=call, daemon=True).start()

    def _answer(self, relay: Relay, ticket: str) -> None:
        # The caller learns of a failure from the relay, and calls again.
        with suppress(Diagnosis, OSError), socket.socket(socket.AF_UNIX) as local:
            local.connect(self.path)
            with request(self._folder, relay, f"/answer/{ticket}") as (connection, _):
                tunnel = protocol.into_tunnel(connection)
            protocol.forward(local, tunnel)
        self._room.release()
