"""The process behind local daemons: it loads the code once, and forks a daemon for each site.

Each daemon has a connection to the command that wants it. Rows arrive there, so no copy of them
touches the disk, and the daemon stops when it closes, so none outlives the command even after a
SIGKILL. multiprocessing's fork server would not do, as it runs the caller's script again in each
child.
"""

import gc
import json
import os
import signal
import sys
import threading
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import ConfigDict, TypeAdapter
from pydantic_core import to_json

from dksvd.data.table import SiteTables
from dksvd.pipeline.warm_up import warm_up
from dksvd.pki.folder import Folder
from site_server.daemon import serve
from site_server.dataset import Dataset
from site_server.host import Host

LOG = "log"
_SWITCH_SECONDS = 0.2
_TABLES = TypeAdapter[SiteTables](SiteTables, config=ConfigDict(arbitrary_types_allowed=True))
_ARRAY = "\0array"  # In JSON, {_ARRAY: name} stands for an array. No column has such a name.


def send_tables(connection: Connection, tables: SiteTables) -> None:
    """The arrays go as safetensors and every other field as JSON, so nothing is pickled."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(array: np.ndarray) -> dict[str, str]:
        arrays[name := str(len(arrays))] = np.ascontiguousarray(array)
        return {_ARRAY: name}

    # A file's name need not be Unicode, and the command has already reported the file's faults.
    unnamed = tuple(
        None
        if t is None
        else replace(
            t, source="its file", faults=dict.fromkeys(t.faults, ""), written=dict(t.written)
        )
        for t in tables
    )
    fields = to_json(unnamed, fallback=set_aside)
    connection.send_bytes(safetensors.numpy.save(arrays))
    connection.send_bytes(fields)


def receive_tables(connection: Connection) -> SiteTables:
    arrays = safetensors.numpy.load(connection.recv_bytes())
    fields = json.loads(
        connection.recv_bytes(), object_hook=lambda o: arrays[o[_ARRAY]] if _ARRAY in o else o
    )
    return _TABLES.validate_python(fields)


def _serve_until_closed(connection: Connection, folder: Path) -> None:
    os.dup2(os.open(folder / LOG, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    table, test = receive_tables(connection)

    def stop_with_command() -> None:
        try:
            connection.poll(None)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)  # its folder is about to go: nothing to save

    threading.Thread(target=stop_with_command, daemon=True).start()
    host = Host(Folder(folder), Dataset.of(table, test), compare_alone=False)
    serve(host, "127.0.0.1:0", lambda port: connection.send_bytes(b"%d" % port))


def _launch(handles: list[str], folders: list[str]) -> None:
    """gRPC starts its threads with the first server, so forking before that is safe."""
    connections = [Connection(int(handle)) for handle in handles]
    warm_up()
    # A thread that waits for the GIL wakes at this interval. With hundreds of them on a few cores,
    # the usual 5 ms leaves the processors no time for anything else.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # or each daemon's collector would copy the pages that they share
    for folder in folders:
        with connections.pop(0) as connection:
            if os.fork() == 0:
                for other in connections:
                    other.close()
                return _serve_until_closed(connection, Path(folder))
    for _ in folders:
        os.wait()
    os._exit(0)  # the command is waiting, and unloading the compiler takes a while


if __name__ == "__main__":
    _launch(sys.argv[1::2], sys.argv[2::2])
