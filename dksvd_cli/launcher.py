"""The process behind local daemons: it loads the code once, and forks a daemon for each site.

Each daemon has a socket to the command that wants it. Rows arrive there, so no copy of them touches
the disk, and the daemon stops when it closes, so none outlives the command even after a SIGKILL.
"""

import gc
import os
import signal
import socket
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from dksvd.data.table import SiteTables, Table, Texts
from dksvd.membership.folder import Folder
from dksvd.methods import METHODS, load_method
from dksvd.records import Array, Record
from dksvd.storage import Stored
from dksvd.training.warm_up import warm_up
from site_server.daemon import serve
from site_server.host import Host

LOG = "log"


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


def _packed(table: Table) -> _Packed:
    """Without the file's name, which need not be Unicode. The command has told of its faults."""
    texts = {name: (column.codes, column.values) for name, column in table.texts.items()}
    faults = dict.fromkeys(table.faults, "")
    return _Packed(**vars(table) | {"texts": texts, "source": "its file", "faults": faults})


def hand_over(line: socket.socket, tables: SiteTables) -> str:
    """Give a daemon its rows. Returns the port that it listens on, or "" if it has died."""
    parcel = _Parcel(tables=[_packed(table) for table in tables if table is not None]).to_bytes()
    try:
        line.sendall(len(parcel).to_bytes(8))
        line.sendall(parcel)
        return line.recv(16).decode()
    except ConnectionError:
        return ""


def _receive(line: socket.socket) -> list[Table]:
    with line.makefile("rb") as stream:
        parcel = _Parcel.from_bytes(stream.read(int.from_bytes(stream.read(8))), "the input")
    return [
        replace(Table(**dict(packed)), texts={n: Texts(*t) for n, t in packed.texts.items()})
        for packed in parcel.tables
    ]


def _serve_until_closed(line: socket.socket, folder: Path) -> None:
    os.dup2(os.open(folder / LOG, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    table, *test = _receive(line)

    def follow_command() -> None:
        try:
            line.recv(1)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)  # its folder is about to go: nothing to save

    threading.Thread(target=follow_command, daemon=True).start()
    host = Host(Folder(folder), table, test[0] if test else None, compare_alone=False)
    serve(host, "127.0.0.1:0", lambda port: line.sendall(b"%d" % port))


def _launch(handles: list[str], folders: list[str]) -> None:
    """gRPC starts its threads with the first server, so forking before that is safe."""
    lines = [socket.socket(fileno=int(handle)) for handle in handles]
    warm_up()
    for method in METHODS:
        load_method(method)
    gc.freeze()  # or each daemon's collector would copy the pages that they share
    for folder in folders:
        with lines.pop(0) as line:
            if os.fork() == 0:
                for other in lines:
                    other.close()
                return _serve_until_closed(line, Path(folder))
    for _ in folders:
        os.wait()
    os._exit(0)  # the command is waiting, and unloading the compiler takes a while


if __name__ == "__main__":
    _launch(sys.argv[1::2], sys.argv[2::2])
