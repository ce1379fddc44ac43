import argparse
import resource
from contextlib import suppress
from pathlib import Path

from dksvd.base.errors import DksvdError
from dksvd.pki.folder import Folder
from dksvd.pki.roster import RELAY, listen_address
from dksvd.wire.relay.server import RelayServer
from dksvd.wire.relay.switchboard import log
from site_server.logs import log_as_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR/relay")
    parser.add_argument("--listen", metavar="HOST:PORT", help="default: the roster's port")


def run(args: argparse.Namespace) -> None:
    folder = Folder(args.folder, RELAY)
    if (relay := folder.roster().relay) is None:
        raise DksvdError(f"the roster.toml in {args.folder} has no [relay]: copy the authority's")
    # Each pair of sites takes two files, and a process often starts with a limit of 1,024.
    with suppress(ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    log_as_json(log)
    listen = args.listen or listen_address(relay.address)
    with folder.locked(), suppress(KeyboardInterrupt):  # which SIGTERM raises too
        server = RelayServer(folder, listen)
        log.info("relaying", extra={"fields": {"listen": listen}})
        server.serve_forever()
    log.info("stopped")
