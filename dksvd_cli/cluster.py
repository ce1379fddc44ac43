"""Real daemons on loopback, for simulate and demo."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from coordinator.training import RESUMABLE
from dksvd.data.table import SiteTables
from dksvd.errors import DksvdError
from dksvd.membership.roster import COORDINATOR
from dksvd.settings_files import to_toml
from dksvd.sparse.threads import thread_count
from dksvd_cli import launcher
from dksvd_cli.provisioning import provision
from site_server.policy import POLICY, Policy

# One person owns all these sites, and the job is theirs.
_OPEN_POLICY = Policy(
    least_sites=1, least_rows=1, least_protection="none", allow_dropouts=True, most_iterations=10**6
)


@contextmanager
def local_daemons(sites: Mapping[str, SiteTables]) -> Iterator[Path]:
    """Yields the coordinator's folder. The sites' folders lie beside it."""
    with tempfile.TemporaryDirectory(prefix="dksvd-") as name:
        root = Path(name)
        folders = [root / site for site in sites]
        # Each daemon picks a free port, which the rosters then get.
        provision(root, dict.fromkeys(sites, "127.0.0.1:1"))
        for folder in folders:
            (folder / POLICY).write_text(to_toml(_OPEN_POLICY))
        with _launched(folders) as lines, ThreadPoolExecutor(4) as pool:
            addresses = pool.map(_address, folders, lines, sites.values())
            provision(root, dict(zip(sites, addresses, strict=True)))
            try:
                yield root / COORDINATOR
            except DksvdError as error:
                # Nobody can restart these daemons or resume their run.
                for folder, line in zip(folders, lines, strict=True):
                    if _has_closed(line):
                        raise _death(folder) from None
                raise DksvdError(str(error).removesuffix(RESUMABLE)) from None


@contextmanager
def _launched(folders: list[Path]) -> Iterator[tuple[socket.socket, ...]]:
    """A socket to the daemon of each folder."""
    ours, theirs = zip(*(socket.socketpair() for _ in folders), strict=True)
    handles, threads = [end.fileno() for end in theirs], str(max(1, thread_count() // len(folders)))
    words = [str(word) for pair in zip(handles, folders, strict=True) for word in pair]
    with subprocess.Popen(
        [sys.executable, "-P", "-m", launcher.__name__, *words],
        pass_fds=handles,
        env=os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads},
        start_new_session=True,  # Ctrl-C is for the command, which stops them
    ) as process:
        try:
            for end in theirs:
                end.close()
            yield ours
        finally:
            for end in ours:
                end.close()
            os.killpg(process.pid, signal.SIGCONT)  # or a frozen daemon could not follow


def _address(folder: Path, line: socket.socket, tables: SiteTables) -> str:
    if port := launcher.hand_over(line, tables):
        return f"127.0.0.1:{port}"
    raise _death(folder)


def _has_closed(line: socket.socket) -> bool:
    with suppress(BlockingIOError):
        return not line.recv(1, socket.MSG_DONTWAIT)
    return False


def _death(folder: Path) -> DksvdError:
    """Its log is JSON, but for Python's own last words."""
    cause = "it was killed, perhaps for lack of memory"
    with suppress(FileNotFoundError, IndexError):
        last = (folder / launcher.LOG).read_text().splitlines()[-1]
        cause = cause if last.startswith("{") else last
    return DksvdError(f"the daemon of {folder.name} has died: {cause}")


def notices(coordinator: Path) -> dict[str, list[str]]:
    """What each site told its owner during the last run."""
    files = sorted(coordinator.parent.glob("*/run/notices.txt"))
    return {path.parts[-3]: path.read_text("utf-8").splitlines() for path in files}
