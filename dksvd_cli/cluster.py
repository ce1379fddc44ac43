"""Real daemons on loopback, for simulate and demo. Run as a module, this is one such daemon.

Rows reach a daemon through its standard input, so no copy of them touches the disk, and the daemon
stops when that pipe closes, so none outlives its parent even after a SIGKILL.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from dksvd.data.table import SiteTables, Table, Texts
from dksvd.errors import DksvdError
from dksvd.membership.folder import Folder
from dksvd.membership.roster import COORDINATOR
from dksvd.records import Array, Record
from dksvd.settings_files import toml_lines
from dksvd.sparse.threads import thread_count
from dksvd.storage import Stored
from dksvd.training.warm_up import warm_up
from dksvd_cli.provisioning import provision
from site_server.daemon import serve
from site_server.host import Host
from site_server.policy import POLICY, Policy

# One person owns all these sites, and the job is theirs.
_OPEN_POLICY = Policy(
    least_sites=1, least_rows=1, least_protection="none", allow_dropouts=True, most_iterations=10**6
)


class _Packed(Record):
    numbers: Array
    texts: dict[str, tuple[Array, tuple[str, ...]]]
    source: str
    number_names: tuple[str, ...]
    image_shape: tuple[int, int, int] | None
    label: str | None
    order: tuple[str, ...]
    faults: dict[str, str]


class _Parcel(Stored):
    FORMAT: ClassVar[str] = "cloud-dksvd rows"
    VERSION: ClassVar[int] = 1

    tables: tuple[_Packed, ...]

    @staticmethod
    def of(tables: SiteTables) -> "_Parcel":
        return _Parcel(
            tables=[
                vars(table) | {"texts": {n: (t.codes, t.values) for n, t in table.texts.items()}}
                for table in tables
                if table is not None
            ]
        )

    def unpack(self) -> list[Table]:
        return [
            replace(Table(**dict(packed)), texts={n: Texts(*t) for n, t in packed.texts.items()})
            for packed in self.tables
        ]


def _hand_over(daemon: subprocess.Popen[bytes], folder: Path, tables: SiteTables) -> str:
    """Returns the address that the daemon listens on."""
    assert daemon.stdin and daemon.stdout
    parcel = _Parcel.of(tables).to_bytes()
    with suppress(BrokenPipeError):
        daemon.stdin.write(len(parcel).to_bytes(8))
        daemon.stdin.write(parcel)
        daemon.stdin.flush()
    if not (port := daemon.stdout.readline().strip()):
        lines = (folder / "log").read_text().splitlines() or ["it was killed"]
        raise DksvdError(f"the daemon {folder.name} did not start: {lines[-1]}")
    return f"127.0.0.1:{int(port)}"


@contextmanager
def local_daemons(sites: Mapping[str, SiteTables]) -> Iterator[Path]:
    """Yields the coordinator's folder. The sites' folders lie beside it."""
    warm_up()  # so that the kernels compile once, and not in every daemon
    threads = str(max(1, thread_count() // len(sites)))
    environment = os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
    daemons: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="dksvd-") as name, ThreadPoolExecutor(4) as pool:
        root = Path(name)
        try:
            # Each daemon picks a free port, which the rosters then get.
            provision(root, dict.fromkeys(sites, "127.0.0.1:1"))
            for site in sites:
                (root / site / POLICY).write_text(toml_lines(_OPEN_POLICY))
                with (root / site / "log").open("w") as log:
                    daemons.append(
                        subprocess.Popen(
                            [sys.executable, "-P", "-m", __name__, str(root / site)],
                            stdin=subprocess.PIPE,
                            stdout=subprocess.PIPE,
                            stderr=log,
                            env=environment,
                            start_new_session=True,  # Ctrl-C is for the parent, which stops them
                        )
                    )
            addresses = pool.map(_hand_over, daemons, map(root.joinpath, sites), sites.values())
            provision(root, dict(zip(sites, addresses, strict=True)))
            yield root / COORDINATOR
        finally:
            for daemon in daemons:
                daemon.kill()  # its folder is about to go, so there is nothing to save
            for daemon in daemons:
                daemon.wait()


def notices(coordinator: Path) -> dict[str, list[str]]:
    """What each site told its owner during the last run."""
    files = sorted(coordinator.parent.glob("*/run/notices.txt"))
    return {path.parts[-3]: path.read_text("utf-8").splitlines() for path in files}


def _serve_until_input_ends(folder: Path) -> None:
    size = int.from_bytes(sys.stdin.buffer.read(8))
    table, *test = _Parcel.from_bytes(sys.stdin.buffer.read(size), "the input").unpack()

    def follow_parent() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=follow_parent, daemon=True).start()
    host = Host(Folder(folder), table, test[0] if test else None, compare_alone=False)
    serve(host, "127.0.0.1:0", lambda port: print(port, flush=True))


if __name__ == "__main__":
    _serve_until_input_ends(Path(sys.argv[1]))
