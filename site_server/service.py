"""The gRPC service: who may call what, and the one place where errors become replies."""

import gc
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import repeat
from typing import NoReturn, cast

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from dksvd.base.errors import DksvdError, Refusal
from dksvd.pipeline.warm_up import warm_up
from dksvd.pki.certificates import SITE, Identity
from dksvd.pki.roster import COORDINATOR, Member, Relay
from dksvd.simulation.comparison import own_gain
from dksvd.wire.channels import CONNECT_SECONDS, dial
from dksvd.wire.diagnosis import Diagnosis, diagnose
from dksvd.wire.v1 import site_pb2 as pb
from dksvd.wire.v1.site_pb2_grpc import SiteServicer
from site_server.attempt import Attempt, joined
from site_server.host import Host
from site_server.links import LinkFailure, Links
from site_server.logs import log, log_fault
from site_server.watchdog import POLL_SECONDS, Reply, Stalled, require_responsive, watched


class Busy(Exception):
    pass


class SiteService(SiteServicer):
    def __init__(self, host: Host) -> None:
        self.host = host
        self._attempt: Attempt | None = None
        self._changed = threading.Condition()
        self._stopping = False
        self.comparing = ThreadPoolExecutor(1, "compare")
        # The latest Join, which may be waiting for the attempt before it, and what ends its call.
        self._claim: tuple[Attempt, Callable[[], object]] | None = None

    def Steer(
        self, commands: Iterator[pb.Command], context: grpc.ServicerContext
    ) -> Iterator[pb.Report]:
        return self._watched(context, lambda: self._steer(commands, context))

    def Check(self, join: pb.Join, context: grpc.ServicerContext) -> pb.Checked:
        return next(self._watched(context, lambda: [self._check(join, context)]))

    def Status(self, request: pb.StatusRequest, context: grpc.ServicerContext) -> pb.SiteStatus:
        return next(self._watched(context, lambda: [self._status(context)]))

    def _watched(
        self, context: grpc.ServicerContext, work: Callable[[], Iterable[Reply]]
    ) -> Iterator[Reply]:
        try:
            yield from watched(self.host.folder.path, work)
        except Stalled as stalled:
            context.abort(grpc.StatusCode.ABORTED, str(stalled))

    def _steer(
        self, commands: Iterator[pb.Command], context: grpc.ServicerContext
    ) -> Iterator[pb.Report]:
        self._caller(context, "Steer", COORDINATOR)
        try:
            join = next(commands, pb.Command()).join
            with self._new_attempt(join.token, context) as attempt:
                try:
                    warm_up()
                    yield from attempt.serve(join, commands)
                except grpc.RpcError:
                    raise
                except Exception as error:
                    report = self._failure(error)
                    attempt.close_links()
                    yield report
                    # The site stays this coordinator's, which is about to start another attempt.
                    for _ in commands:
                        pass
        except grpc.RpcError:
            pass  # the coordinator has gone
        except Exception as error:
            yield self._failure(error)

    def Link(self, frames: Iterator[pb.Frame], context: grpc.ServicerContext) -> Iterator[pb.Frame]:
        peer = self._caller(context, "Link", SITE)
        greeting = next(frames, pb.Frame())
        with self._changed:
            # The neighbour may have had its Start before ours arrived.
            links = self._changed.wait_for(lambda: self._links_of(greeting), CONNECT_SECONDS / 5)
        try:
            if links is None:
                raise Refusal("the frame is not of the current run and attempt")
            outbox = links.answer(peer, greeting, frames)
        except Refusal as refusal:
            self._deny(context, peer, "Link", str(refusal))
        yield from iter(outbox.get, None)

    def _check(self, join: pb.Join, context: grpc.ServicerContext) -> pb.Checked:
        self._caller(context, "Check", COORDINATOR)
        unreachable = {}
        try:
            self.host.audit.record("checked", run=join.run[:64])
            roster = self.host.folder.roster()
            peers = [member for member in roster.site if member.name in join.sites]
            with ThreadPoolExecutor(32) as pool:
                faults = zip(peers, pool.map(self._probe, peers, repeat(roster.relay)), strict=True)
                unreachable = {peer.name: fault for peer, fault in faults if fault}
            report = pb.Report(joined=joined(self.host.admit(join)))
        except Exception as error:
            report = self._failure(error)
        return pb.Checked(report=report, unreachable=unreachable)

    def _status(self, context: grpc.ServicerContext) -> pb.SiteStatus:
        self._caller(context, "Status", COORDINATOR, self.host.folder.name)
        if self.host.dataset.watch.encoding:
            return pb.SiteStatus(phase="encoding")
        try:
            return attempt.status() if (attempt := self._attempt) else pb.SiteStatus()
        except Exception as error:
            context.abort(grpc.StatusCode.INTERNAL, self._failure(error).failure.text)

    def stop(self) -> None:
        """Waits for the phase in hand, unless that is stuck on the disk."""
        with self._changed, suppress(Stalled):
            self._stopping = True
            while self._attempt:
                self._attempt.cancel()
                require_responsive(self.host.folder.path)
                self._changed.wait(POLL_SECONDS)

    def _caller(self, context: grpc.ServicerContext, call: str, role: str, name: str = "") -> str:
        """Admits the given role or the named site, if the roster pins the certificate's key."""
        try:
            caller = Identity.of(cast(list[bytes], context.auth_context()["x509_pem_cert"])[0])
            roster = self.host.folder.roster()
        except Exception as error:
            log_fault("cannot identify a caller", error)
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "the site cannot read its roster")
        # The role follows from the name, so the authority cannot promote a pinned site.
        fitting = (caller.role == COORDINATOR) == (caller.name == COORDINATOR)
        if not fitting or roster.pins.get(caller.name) != caller.tls_key:
            self._deny(context, caller.name, call, "the certificate is not in the site's roster")
        if caller.expires < datetime.now(UTC):  # on a connection made while it was valid
            self._deny(context, caller.name, call, "the certificate has expired")
        if caller.role != role and caller.name != name:
            self._deny(context, caller.name, call, f"only a {role} may call {call}")
        return caller.name

    def _deny(self, context: grpc.ServicerContext, caller: str, call: str, why: str) -> NoReturn:
        with suppress(OSError):
            self.host.audit.record("denied", caller=caller, call=call, reason=why)
        context.abort(grpc.StatusCode.PERMISSION_DENIED, why)

    def _failure(self, error: Exception) -> pb.Report:
        """Only a Refusal's text leaves the site. Any other may quote a row, so it is logged."""
        cause = {Busy: pb.Failure.BUSY, LinkFailure: pb.Failure.LINK}.get(type(error))
        if isinstance(error, Refusal | Busy):
            text = str(error)
        elif isinstance(error, OSError) and error.errno:
            text = f"it cannot use its folder ({os.strerror(error.errno)})"
        elif isinstance(error, MemoryError):
            text = "it ran out of memory: lower --atoms"
        elif isinstance(error, DksvdError):
            text = "its data does not fit the job; its own log says why"
        else:
            text = "it met an unexpected error, which its own log has"
        if not isinstance(error, Refusal | Busy) or error.__cause__:
            log_fault("failure", error)
        with suppress(OSError):
            self.host.audit.record("interrupted" if cause else "refused", reason=text)
        return pb.Report(failure=pb.Failure(cause=cause, text=text))

    def _probe(self, peer: Member, relay: Relay | None) -> str:
        if peer.name == self.host.folder.name:
            return ""
        try:
            with dial(self.host.folder, peer, relay) as channel:
                health = health_pb2_grpc.HealthStub(channel)
                health.Check(health_pb2.HealthCheckRequest(), timeout=CONNECT_SECONDS)
        except Diagnosis as diagnosis:
            return str(diagnosis)
        except grpc.RpcError as error:
            return str(diagnose(self.host.folder, peer, relay, error))
        return ""

    def _links_of(self, frame: pb.Frame) -> Links | None:
        links = self._attempt.links if self._attempt else None
        return links if links and (links.run, links.attempt) == (frame.run, frame.attempt) else None

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    @contextmanager
    def _new_attempt(self, token: bytes, context: grpc.ServicerContext) -> Iterator[Attempt]:
        """One attempt at a time. A coordinator may replace its own, but not another's."""
        attempt = Attempt(self.host, token, self._notify)
        context.add_callback(attempt.cancel)
        self._await_turn(attempt, context)
        try:
            yield attempt
        finally:
            attempt.cancel()
            if attempt.links:
                with suppress(OSError):
                    self.host.audit.record("sent", run=attempt.run, bytes=attempt.links.sent)
                    for peer, why in [*attempt.links.rejected.items()]:
                        self.host.audit.record("denied", caller=peer, call="Link", reason=why)
            self.host.metrics.add("epochs", "finished" if attempt.finished else "unfinished")
            with self._changed:
                self._attempt = None
                self._withdraw(attempt)
                self._changed.notify_all()
                if not self._stopping:
                    self.comparing.submit(self._wind_up, attempt)

    def _await_turn(self, attempt: Attempt, context: grpc.ServicerContext) -> None:
        """Of the Joins that queue behind a long phase, the latest wins and the others leave."""
        with self._changed:
            if not context.is_active():
                raise grpc.RpcError
            if self._claim:
                earlier, end_call = self._claim
                if earlier.token != attempt.token and not earlier.cancelled.is_set():
                    raise Busy("it is busy with a run of another coordinator process")
                end_call()
            self._claim = attempt, context.cancel
            while self._attempt and context.is_active():
                self._changed.wait(POLL_SECONDS)
            if self._stopping or not context.is_active():
                self._withdraw(attempt)
                raise grpc.RpcError
            self._attempt = attempt

    def _withdraw(self, attempt: Attempt) -> None:
        """A claim that outlived its attempt would keep the rows' caches."""
        if self._claim and self._claim[0] is attempt:
            self._claim = None

    def _wind_up(self, attempt: Attempt) -> None:
        """An attempt's copies of the rows are large, and an idle daemon would not collect them."""
        if attempt.model and self.host.compare_alone:
            self._compare(attempt)
        attempt.trainer = None
        gc.collect()

    def _compare(self, attempt: Attempt) -> None:
        """Tell the owner what federating gained. It gives way to the next job, and to a stop."""

        def give_way(_: object) -> None:
            if self._attempt or self._stopping:
                raise Busy

        assert attempt.model and attempt.trainer
        try:
            attempt.tell_owner(own_gain(attempt.trainer.site, attempt.model, give_way))
        except Busy:
            pass
        except Exception:
            log.exception("cannot compare the model with the site's own")
