"""Whom the relay admits, and how it puts a caller through to a site."""

import logging
import secrets
import socket
import ssl
import threading
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import contextmanager, suppress
from http import HTTPStatus
from queue import Empty, SimpleQueue

import h11

from dksvd.base.errors import DksvdError
from dksvd.pki.folder import Folder
from dksvd.pki.roster import Roster
from dksvd.wire.diagnosis import peer_identity
from dksvd.wire.relay import protocol

log = logging.getLogger("dksvd.relay")

MAX_TUNNELS_PER_PAIR = 16
"""A run needs one. The rest are for `check`, `status` and those of a broken attempt that linger."""


class _Refused(Exception):
    def __init__(self, status: HTTPStatus) -> None:
        self.status = status


class Visitor:
    """A connection whose certificate the authority has signed, and its request."""

    def __init__(self, connection: ssl.SSLSocket) -> None:
        self.connection, self._http = connection, h11.Connection(h11.SERVER)
        self.identity = peer_identity(connection)
        request = protocol.next_event(self._http, connection)
        if not isinstance(request, h11.Request):
            raise ConnectionResetError
        protocol.next_event(self._http, connection)  # the end of the request
        self.verb, _, self.subject = request.target.decode().removeprefix("/").partition("/")
        self.same_protocol = tuple(map(str.encode, protocol.UPGRADE[-1])) in list(request.headers)

    def reply(self, status: HTTPStatus) -> None:
        self.connection.sendall(self._http.send(h11.Response(status_code=status, headers=[])))

    def upgrade(self, headers: Sequence[tuple[str, str]] = ()) -> None:
        reply = h11.InformationalResponse(status_code=101, headers=[*protocol.UPGRADE, *headers])
        self.connection.sendall(self._http.send(reply))


class _Line:
    """A site that listens, and the calls that it has yet to answer, by their tickets."""

    def __init__(self, site: Visitor) -> None:
        self.site = site
        self.tickets: SimpleQueue[str] = SimpleQueue()
        self.calls: dict[str, Future[socket.socket]] = {}

    def next_tickets(self) -> bytes:
        """All that are due, or none when it is time for a heartbeat."""
        due = []
        with suppress(Empty):
            due.append(self.tickets.get(timeout=protocol.HEARTBEAT_SECONDS))
            while True:
                due.append(self.tickets.get_nowait())
        return " ".join(due).encode() + b"\n"


class Switchboard:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._lines: dict[str, _Line] = {}
        self._tunnels: Counter[tuple[str, str]] = Counter()

    def serve(self, visitor: Visitor) -> None:
        """A member's name comes from its pinned certificate, never from its request."""
        try:
            roster = self._admit(visitor)
            if visitor.verb == "call":
                self._call(visitor, roster)
            elif visitor.verb == "answer":
                self._answer(visitor)
            elif visitor.verb == "listen" and visitor.identity.name in roster.members:
                self._listen(visitor)
            elif visitor.verb == "health":
                visitor.reply(HTTPStatus.NO_CONTENT)
            else:
                raise _Refused(HTTPStatus.BAD_REQUEST)
        except _Refused as refusal:
            visitor.reply(refusal.status)

    def _admit(self, visitor: Visitor) -> Roster:
        try:
            roster = self._folder.roster()
        except (DksvdError, OSError) as error:
            log.error("cannot read the roster", extra={"fields": {"cause": str(error)}})
            raise _Refused(HTTPStatus.INTERNAL_SERVER_ERROR) from None
        if roster.pins.get(visitor.identity.name) != visitor.identity.tls_key:
            log.warning("not in the roster", extra={"fields": {"name": visitor.identity.name}})
            raise _Refused(HTTPStatus.FORBIDDEN)
        if not visitor.same_protocol:
            raise _Refused(HTTPStatus.BAD_REQUEST)
        return roster

    def _listen(self, site: Visitor) -> None:
        """A site's new line replaces its old one, which may have died in silence."""
        name, line = site.identity.name, _Line(site)
        with self._lock:
            if old := self._lines.get(name):
                protocol.hang_up(old.site.connection)
                old.tickets.put("")  # This wakes its thread.
            self._lines[name] = line
        log.info("connected", extra={"fields": {"site": name}})
        try:
            site.upgrade()
            site.connection.settimeout(protocol.HEARTBEAT_TIMEOUT_SECONDS)
            while site.connection.recv(1):
                site.connection.sendall(line.next_tickets())
        finally:
            with self._lock:
                if self._lines.get(name) is line:
                    del self._lines[name]
                    log.info("disconnected", extra={"fields": {"site": name}})
                for answer in line.calls.values():
                    answer.cancel()

    def _call(self, caller: Visitor, roster: Roster) -> None:
        if (site := roster.members.get(caller.subject)) is None:
            raise _Refused(HTTPStatus.NOT_FOUND)
        with self._counted(caller.identity.name, site.name):
            line = self._lines.get(site.name)
            if line is None or line.site.identity.tls_key != site.tls_key:
                raise _Refused(HTTPStatus.SERVICE_UNAVAILABLE)
            with self._ring(line) as answered:
                certificate = b64encode(line.site.identity.certificate).decode()
                caller.upgrade([(protocol.CERTIFICATE_HEADER, certificate)])
                protocol.forward(protocol.into_tunnel(caller.connection), answered)

    @contextmanager
    def _counted(self, caller: str, site: str) -> Iterator[None]:
        """The limit is for each pair, so that no member can use up another's share."""
        with self._lock:
            if self._tunnels[caller, site] >= MAX_TUNNELS_PER_PAIR:
                raise _Refused(HTTPStatus.TOO_MANY_REQUESTS)
            self._tunnels[caller, site] += 1
        try:
            yield
        finally:
            with self._lock:
                self._tunnels[caller, site] -= 1

    def _ring(self, line: _Line) -> socket.socket:
        """The site's end of a new tunnel."""
        ticket = secrets.token_hex(16)
        with self._lock:
            answer = line.calls[ticket] = Future()
        line.tickets.put(ticket)
        with suppress(TimeoutError, CancelledError):
            answer.result(protocol.ANSWER_SECONDS)
        with self._lock:
            del line.calls[ticket]
        if answer.cancelled():  # The line has dropped.
            raise _Refused(HTTPStatus.SERVICE_UNAVAILABLE)
        if answer.cancel():
            raise _Refused(HTTPStatus.GATEWAY_TIMEOUT)
        return answer.result()

    def _answer(self, site: Visitor) -> None:
        line = self._lines.get(site.identity.name)
        if line is None or (answer := line.calls.get(site.subject)) is None:
            raise _Refused(HTTPStatus.NOT_FOUND)
        site.upgrade()
        tunnel = protocol.into_tunnel(site.connection)
        try:
            answer.set_result(tunnel)
        except InvalidStateError:  # The caller has given up.
            tunnel.close()
