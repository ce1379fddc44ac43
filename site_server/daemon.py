"""Starting and stopping the server."""

import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from dksvd.base.errors import DksvdError
from dksvd.base.limits import MAX_SITES
from dksvd.pipeline.warm_up import warm_up
from dksvd.pki.folder import Folder
from dksvd.pki.roster import listen_address, split_address
from dksvd.sparse.threads import serial_blas
from dksvd.wire.channels import SERVER_OPTIONS, server_credentials
from dksvd.wire.relay.listener import Listener
from dksvd.wire.v1.site_pb2_grpc import add_SiteServicer_to_server
from site_server.host import Host
from site_server.logs import log, log_as_json
from site_server.service import SiteService

# Threads start only when needed. Calls are capped below them, so that health never has to queue.
_THREADS = 2 * MAX_SITES + 64
# A stop waits this long for the phase in hand. Files are replaced whole, so none is then damaged.
_STOP_SECONDS = 20


def default_listen(folder: Folder) -> str | None:
    """A site without an address opens no port."""
    if (member := folder.roster().members.get(folder.name)) is None:
        raise DksvdError(f"{folder.name} is not in its own roster.toml")
    return listen_address(member.address) if member.address else None


class Daemon:
    """Serves from construction until stop()."""

    def __init__(self, host: Host, listen: str | None) -> None:
        if listen:
            split_address(listen)
        host.policy()  # a fault in it should stop the start, not the first job
        self._service, self._health = SiteService(host), health.HealthServicer()
        self._threads = ThreadPoolExecutor(_THREADS, "call")
        self._server = grpc.server(
            self._threads, options=SERVER_OPTIONS, maximum_concurrent_rpcs=_THREADS
        )
        add_SiteServicer_to_server(self._service, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._health.set("dksvd.wire.v1.Site", health_pb2.HealthCheckResponse.SERVING)
        credentials = server_credentials(host.folder)
        try:
            self.port = self._server.add_secure_port(listen, credentials) if listen else 0
        except RuntimeError:
            raise DksvdError(
                f"cannot listen on {listen}: the port is in use or needs privileges, or the "
                "address is not this machine's; choose another with --listen"
            ) from None
        self._listener = Listener(host.folder, log) if host.folder.roster().relay else None
        if self._listener:
            self._server.add_secure_port(f"unix:{self._listener.path}", credentials)
        self._server.start()
        if self._listener:
            self._listener.start()

    def stop(self) -> None:
        """Returns once the phase in hand has ended, or has proved to be stuck on the disk."""
        self._health.enter_graceful_shutdown()
        if self._listener:
            self._listener.stop()
        self._server.stop(None).wait()
        self._service.stop()
        self._threads.shutdown()
        self._service.comparing.shutdown()


def serve(
    host: Host, listen: str | None, on_ready: Callable[[int], None] = lambda port: None
) -> None:
    """Run as this process's daemon until SIGTERM or SIGINT."""
    log_as_json(log)
    stopped = threading.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: stopped.set())
    # BLAS's own threads spin while they wait, which starves daemons that share a machine.
    with host.folder.locked(), serial_blas():
        daemon = Daemon(host, listen)
        log.info("serving", extra={"fields": {"site": host.folder.name, "listen": listen}})
        on_ready(daemon.port)
        try:
            warm_up()
            # Python runs a handler only when this thread wakes, and a signal may hit another.
            while not stopped.wait(0.2):
                pass
        finally:
            deadline = threading.Timer(_STOP_SECONDS, os._exit, [1])
            deadline.daemon = True
            deadline.start()
            daemon.stop()
        log.info("stopped")
