"""The coordinator's open calls, one to each site."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from queue import Empty, SimpleQueue

import grpc

from dksvd.base.errors import DksvdError
from dksvd.pki.folder import Folder
from dksvd.pki.roster import Member, Relay
from dksvd.wire.channels import PING_TIMEOUT_SECONDS, dial
from dksvd.wire.diagnosis import Diagnosis, diagnose, site_verdict
from dksvd.wire.v1 import site_pb2 as pb
from dksvd.wire.v1.site_pb2_grpc import SiteStub

_RETRY_SECONDS = 0.25
_SLOW_SECONDS = 15


class Interruption(Exception):
    """The attempt has ended, but the run can go on in another."""


class Absence(DksvdError):
    def __init__(self, causes: Mapping[str, str], seconds: float) -> None:
        told = "; ".join(f"{site}: {cause}" for site, cause in list(causes.items())[:5])
        super().__init__(f"gave up on {', '.join(causes)} after {seconds:g} s ({told})")
        self.sites = set(causes)


class _Call:
    """Dials in a thread of its own, so that a site that does not answer delays no other."""

    def __init__(self, folder: Folder, site: Member, relay: Relay | None, events: "Events") -> None:
        self.site = site.name
        self.commands: SimpleQueue[pb.Command | None] = SimpleQueue()
        self.model_chunks: list[bytes] = []
        self._folder, self._member, self._relay, self._events = folder, site, relay, events
        self._closed: Future[None] = Future()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        try:
            with dial(self._folder, self._member, self._relay) as channel:
                ending = self._read(channel)
        except Diagnosis as diagnosis:
            ending = diagnosis
        self._events.put((self, ending))
        self.commands.put(None)

    def _read(self, channel: grpc.Channel) -> Diagnosis:
        broken, answered = Diagnosis("its call broke", "see its log"), False
        if self._closed.done():
            return broken  # a late Join would displace the call that has replaced this one
        reports = SiteStub(channel).Steer(iter(self.commands.get, None))
        self._closed.add_done_callback(lambda _: reports.cancel())
        try:
            for report in reports:
                answered = True
                if report.HasField("model_chunk"):
                    self.model_chunks.append(report.model_chunk)
                else:
                    self._events.put((self, report))
        except grpc.RpcError as error:
            if answered or self._closed.done():
                return site_verdict(error) or broken
            return diagnose(self._folder, self._member, self._relay, error)
        return broken

    def close(self) -> None:
        self._closed.cancel()


Events = SimpleQueue[tuple[_Call, pb.Report | Diagnosis]]


class Calls:
    def __init__(self, folder: Folder, tell: Callable[[str], None]) -> None:
        self._folder, self._tell = folder, tell
        self._calls: dict[str, _Call] = {}
        self._events: Events = SimpleQueue()

    def join(self, join: pb.Join, patience: float) -> dict[str, pb.Joined]:
        """Open a new call to every site, trying absent ones again for so many seconds.

        Each site has that long from its own first failure. One that has taken the call is waited
        for, since it may have a long computation to end first.

        An old call stays open until the site has the new one, which leaves no gap for another
        coordinator to take the site in.
        """
        old = list(self._calls.values())
        self._calls, began = {}, time.monotonic()
        due = dict.fromkeys(join.sites, 0.0)
        joined: dict[str, pb.Joined] = {}
        causes: dict[str, str] = {}
        deadlines: dict[str, float] = {}
        overdue: set[str] = set()  # those that have failed again since their deadline
        try:
            while len(joined) < len(join.sites):
                if causes and causes.keys() == overdue:
                    raise Absence(causes, patience)
                if ready := [site for site, when in due.items() if when <= time.monotonic()]:
                    due = {site: when for site, when in due.items() if site not in ready}
                    self._open(ready, join)
                if not (event := self._next(_RETRY_SECONDS)):
                    continue
                site, reply = event
                if isinstance(reply, pb.Report) and not reply.HasField("failure"):
                    if reply.still_encoding:
                        self._tell(f"Waiting for {site}: it is still encoding its text or images.")
                    else:
                        joined[site] = reply.joined
                    causes.pop(site, None)
                    overdue.discard(site)
                    continue
                cause = _passing_cause(site, reply)
                if site not in causes:
                    self._tell(f"Waiting up to {patience:g} s for {site}: {cause}")
                    deadlines[site] = time.monotonic() + patience
                if time.monotonic() >= deadlines[site]:
                    overdue.add(site)
                causes[site] = cause
                joined.pop(site, None)
                self._calls.pop(site).close()
                due[site] = time.monotonic() + _RETRY_SECONDS
                if not old and _is_busy(reply):
                    # A newcomer must hold no site that the running coordinator may want back.
                    # It tries again only for as long as a dead one's calls can linger.
                    self.close()
                    self._calls, joined = {}, {}
                    due = dict.fromkeys(join.sites, time.monotonic() + 1)
                    if time.monotonic() > began + min(patience, 2 * PING_TIMEOUT_SECONDS):
                        raise DksvdError(f"{site}: {cause}")
        finally:
            for call in old:
                call.close()
        return {site: joined[site] for site in join.sites}

    def _open(self, sites: list[str], join: pb.Join) -> None:
        roster = self._folder.roster()  # read anew: a site may come back elsewhere
        members = roster.members
        for site in sites:
            if site not in members:
                raise DksvdError(f"the run's site {site} is no longer in roster.toml")
            self._calls[site] = _Call(self._folder, members[site], roster.relay, self._events)
            self._calls[site].commands.put(pb.Command(join=join))

    def ask(self, commands: Mapping[str, pb.Command]) -> dict[str, pb.Report]:
        """Send each site its command and wait for all, for as long as they stay alive."""
        for site, command in commands.items():
            self._calls[site].commands.put(command)
        reports: dict[str, pb.Report] = {}
        warned = False
        while len(reports) < len(commands):
            if event := self._next(_SLOW_SECONDS):
                site, reply = event
                if isinstance(reply, Diagnosis) or reply.HasField("failure"):
                    raise Interruption(f"{site}: {self._root_cause(site, reply)}")
                reports[site] = reply
            elif not warned:
                warned = True
                self._tell(
                    f"Still working, and alive: {', '.join(commands.keys() - reports.keys())}"
                )
        return reports

    def _root_cause(self, site: str, reply: pb.Report | Diagnosis) -> str:
        """A site that refuses also ends its links, and its neighbours may report that first."""
        cause = _passing_cause(site, reply)
        while event := self._next(0.1):
            if isinstance(event[1], pb.Report) and event[1].HasField("failure"):
                _passing_cause(*event)
        return cause

    def _next(self, seconds: float) -> tuple[str, pb.Report | Diagnosis] | None:
        try:
            while True:
                call, reply = self._events.get(timeout=seconds)
                if self._calls.get(call.site) is call:
                    return call.site, reply
        except Empty:
            return None

    def model_from(self, site: str) -> bytes:
        return b"".join(self._calls[site].model_chunks)

    def close(self) -> None:
        for call in self._calls.values():
            call.close()


def _is_busy(reply: pb.Report | Diagnosis) -> bool:
    return isinstance(reply, pb.Report) and reply.failure.cause == pb.Failure.BUSY


def _passing_cause(site: str, reply: pb.Report | Diagnosis) -> str:
    """The text of a fault that may pass. Any other ends the run."""
    if isinstance(reply, Diagnosis):
        text, lasting = str(reply), reply.lasting
    else:
        text, lasting = reply.failure.text, reply.failure.cause == pb.Failure.REFUSED
    if lasting:
        raise DksvdError(f"{site}: {text}")
    return text


def to_all(sites: Iterable[str], command: pb.Command) -> dict[str, pb.Command]:
    return dict.fromkeys(sites, command)
