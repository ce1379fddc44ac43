"""Real daemons on loopback, for simulate and demo."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from coordinator.training import RESUMABLE, train
from dksvd.base.errors import DksvdError
from dksvd.base.settings_files import to_toml
from dksvd.data.table import SiteTables
from dksvd.pipeline.model import Model
from dksvd.pki.roster import COORDINATOR
from dksvd.sparse.threads import thread_count
from dksvd_cli import launcher
from dksvd_cli.provisioning import provision
from site_server.policy import POLICY, Policy

# One person owns all these sites, and the job is theirs.
_OPEN_POLICY = Policy(
    least_sites=1,
    least_rows=1,
    least_protection="none",
    allow_leave_site_out=True,
    allow_dropouts=True,
    most_iterations=10**6,
)


@dataclass(frozen=True)
class Cluster:
    root: Path  # of the members' folders

    def train(self, **options: Any) -> Model:
        """options are those of coordinator.train."""
        model = train(self.root / COORDINATOR, one_machine=True, **options).model
        assert model is not None
        return model

    def notices(self) -> dict[str, list[str]]:
        """What each site told its owner during the last run."""
        files = sorted(self.root.glob("*/run/notices.txt"))
        return {path.parts[-3]: path.read_text("utf-8").splitlines() for path in files}


@contextmanager
def local_daemons(sites: Mapping[str, SiteTables]) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="dksvd-") as name:
        root = Path(name)
        folders = [root / site for site in sites]
        # Each daemon picks a free port, which the rosters then get.
        provision(root, dict.fromkeys(sites, "127.0.0.1:1"))
        for folder in folders:
            (folder / POLICY).write_text(to_toml(_OPEN_POLICY))
        with _launched(folders) as connections, ThreadPoolExecutor(4) as pool:
            addresses = pool.map(_address, folders, connections, sites.values())
            provision(root, dict(zip(sites, addresses, strict=True)))
            try:
                yield Cluster(root)
            except DksvdError as error:
                # Nobody can restart these daemons or resume their run.
                for folder, connection in zip(folders, connections, strict=True):
                    if connection.poll():  # A running daemon sends nothing, so this one has died.
                        raise _death(folder) from None
                raise DksvdError(str(error).removesuffix(RESUMABLE)) from None


@contextmanager
def _launched(folders: list[Path]) -> Iterator[tuple[Connection, ...]]:
    """A connection to the daemon of each folder."""
    ours, theirs = zip(*(Pipe() for _ in folders), strict=True)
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
            os.killpg(process.pid, signal.SIGCONT)  # A suspended daemon must wake to stop.


def _address(folder: Path, connection: Connection, tables: SiteTables) -> str:
    """Give a daemon its rows, and learn where it listens."""
    try:
        launcher.send_tables(connection, tables)
        return f"127.0.0.1:{connection.recv_bytes().decode()}"
    except (ConnectionError, EOFError):
        raise _death(folder) from None


def _death(folder: Path) -> DksvdError:
    """A daemon logs in JSON, so a last line that is not JSON ends a traceback."""
    cause = "it was killed, perhaps for lack of memory"
    with suppress(FileNotFoundError, IndexError):
        last = (folder / launcher.LOG).read_text(errors="replace").splitlines()[-1]
        cause = cause if last.startswith("{") else last
    return DksvdError(f"the daemon of {folder.name} has died: {cause}")
