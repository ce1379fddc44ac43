"""Real daemons on loopback, in this process or in their own. The tests use them too."""

import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np

from coordinator.polling import statuses
from coordinator.training import train
from dksvd.base.settings_files import to_toml
from dksvd.base.storage import write_atomically
from dksvd.data.table import table_from_arrays
from dksvd.pki.folder import ROSTER, Folder
from dksvd.wire.relay.client import relay_fault
from dksvd.wire.v1 import site_pb2 as pb
from dksvd_cli.provisioning import provision
from site_server.daemon import Daemon
from site_server.dataset import Dataset
from site_server.host import Host
from site_server.policy import POLICY, Policy

COMMAND = [sys.executable, "-m", "dksvd_cli"]
reserved_ports = ExitStack()


def dksvd(*words, **options):
    """Run the command as a user would."""
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def free_address():
    """An address that nothing listens on, and that no other process is given until the test ends.

    Linux lets a server bind a port that is held like this, and hands it to nobody else.
    """
    holder = reserved_ports.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{holder.getsockname()[1]}"
    if sys.platform != "linux":
        holder.close()
    return address


def deal(x, y, sites):
    """The tables of a Federation, whose sites take the rows in turn."""
    return {f"s{n}": (table_from_arrays(x[n::sites], y[n::sites]), None) for n in range(sites)}


class Federation:
    """Provisioned folders with a daemon for each. tables maps a site to (rows, test rows).

    If dialling_out names any sites, those have no address, and `dksvd relay` runs too.
    """

    def __init__(self, root, tables, dialling_out=(), **policy):
        self.root, self.tables, self.running = root, dict(tables), {}
        self.addresses = {site: None if site in dialling_out else free_address() for site in tables}
        self.relay_address, self.relay = free_address() if dialling_out else None, None
        self.coordinator = root / "coordinator"
        provision(root, self.addresses, self.relay_address)
        for site in tables:
            self.set_policy(site, **policy)

    def member(self, site):
        return Folder(self.coordinator).roster().members[site]

    def set_policy(self, site, **policy):
        write_atomically(self.root / site / POLICY, to_toml(Policy(**policy)))

    def set_address(self, member, site, address):
        """Where one member's roster says that a site is."""
        roster = Folder(self.root / member).roster()
        moved = roster.members[site].replace(address=address)
        roster.including(moved).save(self.root / member / ROSTER)

    def start(self, site, **options):
        host = Host(
            Folder(self.root / site),
            Dataset.of(*self.tables[site]),
            **{"compare_alone": False} | options,
        )
        self.running[site] = Daemon(host, self.addresses[site])

    def stop(self, site):
        self.running.pop(site).stop()

    def start_relay(self):
        with (self.root / "relay.log").open("a") as log:
            self.relay = subprocess.Popen([*COMMAND, "relay", str(self.root / "relay")], stderr=log)
        folder = Folder(self.coordinator)
        wait_until(lambda: relay_fault(folder, folder.roster().relay) is None)

    def stop_relay(self):
        self.relay.kill()
        self.relay.wait()

    def train(self, **options):
        return train(self.coordinator, **{"wait": 20} | options)

    def statuses(self):
        return statuses(Folder(self.coordinator), {s: self.addresses[s] for s in self.running})

    def wait_until_idle(self):
        """train returns at the first refusal or the last report, while sites are still at work."""
        wait_until(lambda: all(status == pb.SiteStatus() for status in self.statuses().values()))

    def audit(self, site):
        self.wait_until_idle()
        return list(map(json.loads, (self.root / site / "audit.jsonl").read_text().splitlines()))

    def __enter__(self):
        if self.relay_address:
            self.start_relay()
        for site in self.tables:
            self.start(site)
        return self

    def __exit__(self, *_):
        for site in list(self.running):
            self.stop(site)
        if self.relay:
            self.stop_relay()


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

    def __enter__(self):
        super().__enter__()
        self.wait_until_idle()
        return self
