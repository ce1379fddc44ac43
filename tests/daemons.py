"""Real daemons on loopback, in this process or in their own."""

import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np

from coordinator.preflight import statuses
from coordinator.training import train
from dksvd.membership.folder import Folder
from dksvd.settings_files import toml_lines
from dksvd.wire.diagnosis import Diagnosis
from dksvd_cli.provisioning import provision
from site_server.daemon import Daemon
from site_server.host import Host
from site_server.policy import Policy

COMMAND = [sys.executable, "-m", "dksvd_cli"]


def dksvd(*words, **options):
    """Run the command as a user would."""
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def free_addresses(count):
    """On a loopback address that outgoing calls do not use, so none of them takes the port."""
    with ExitStack() as stack:
        host = "127.0.0.2" if sys.platform == "linux" else "127.0.0.1"
        sockets = [stack.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [f"{host}:{held.getsockname()[1]}" for held in sockets]


class Federation:
    """Provisioned folders with a daemon for each. tables maps a site to (rows, test rows)."""

    def __init__(self, root, tables, **policy):
        self.root, self.tables, self.running = root, dict(tables), {}
        self.addresses = dict(zip(tables, free_addresses(len(tables)), strict=True))
        self.coordinator = root / "coordinator"
        provision(root, self.addresses)
        for site in tables:
            self.set_policy(site, **policy)

    def set_policy(self, site, **policy):
        (self.root / site / "policy.toml").write_text(toml_lines(Policy(**policy)))

    def start(self, site, **options):
        host = Host(
            Folder(self.root / site), *self.tables[site], **{"compare_alone": False} | options
        )
        self.running[site] = Daemon(host, self.addresses[site])

    def stop(self, site):
        self.running.pop(site).stop()

    def train(self, **options):
        return train(self.coordinator, **{"wait": 20} | options)

    def audit(self, site):
        return list(map(json.loads, (self.root / site / "audit.jsonl").read_text().splitlines()))

    def __enter__(self):
        for site in self.tables:
            self.start(site)
        return self

    def __exit__(self, *_):
        for site in list(self.running):
            self.stop(site)


class ProcessFederation(Federation):
    """Each daemon is `dksvd serve`, so it can be killed or frozen."""

    def start(self, site, *words):
        table, data = self.tables[site][0], self.root / f"{site}.npz"
        labels = table.texts["y"]
        np.savez(data, x=table.numbers, y=np.array(labels.values)[labels.codes])
        with (self.root / f"{site}.log").open("a") as log:
            serve = ["serve", str(self.root / site), "--data", str(data), "--no-compare", *words]
            self.running[site] = subprocess.Popen([*COMMAND, *serve], stderr=log)

    def stop(self, site):
        daemon = self.running.pop(site)
        daemon.kill()
        daemon.wait()

    def statuses(self):
        return statuses(Folder(self.coordinator), self.addresses)

    def __enter__(self):
        super().__enter__()
        wait_until(lambda: not any(isinstance(s, Diagnosis) for s in self.statuses().values()))
        return self
