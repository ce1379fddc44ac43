"""A federation in network namespaces, behind nftables and tinyproxy. .ci/firewalls runs it."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest

from benchmarks.daemons import COMMAND, wait_until
from dksvd.pipeline.model import Model
from dksvd_cli.provisioning import provision
from tests.samples import blobs

pytestmark = pytest.mark.skipif("DKSVD_NAMESPACES" not in os.environ, reason="needs root")

SITES = "open", "shut", "proxied", "password"
IP = {
    host: f"192.0.2.{number}"
    for number, host in enumerate(["relay", "proxy", "coordinator", *SITES], 1)
}
PASSWORD = "k7-Wq.93xZ_v"
PROXIES = {
    "proxied": f"http://{IP['proxy']}:3128",
    "password": f"http://clinic:{PASSWORD}@{IP['proxy']}:3129",
    "coordinator": f"http://{IP['proxy']}:3128",
}
JOB = "--method", "dksvd", "--atoms", "24"


class Network:
    """Hosts on one bridge, which has a namespace of its own and no way out."""

    def __init__(self, root, held):
        self.root, self._held, self.running = root, held, {}
        for host in "bridge", *IP:
            subprocess.run(["ip", "netns", "add", self._space(host)], check=True)
            held.callback(subprocess.run, ["ip", "netns", "delete", self._space(host)])
        self._ip("bridge", "link add br0 up type bridge")
        for host, address in IP.items():
            peer = f"peer name eth0 netns {self._space(host)}"
            self._ip("bridge", f"link add to-{host} up master br0 type veth {peer}")
            self._ip(host, f"address add {address}/24 dev eth0")
            self._ip(host, "link set eth0 up")
            self._ip(host, "link set lo up")

    def _space(self, host):
        return f"relay-test-{os.getpid()}-{host}"

    def _ip(self, host, command):
        subprocess.run(["ip", "-n", self._space(host), *command.split()], check=True)

    def _inside(self, host, words, proxy=None):
        """The arguments of a subprocess on that host."""
        env = {name: text for name, text in os.environ.items() if "_proxy" not in name.lower()}
        if proxy := proxy or PROXIES.get(host):
            env["https_proxy"] = proxy
        args = ["ip", "netns", "exec", self._space(host), *map(str, words)]
        return {"args": args, "env": env | {"OMP_NUM_THREADS": "1"}, "text": True}

    def run(self, host, *words, proxy=None, **options):
        return subprocess.run(**self._inside(host, words, proxy), capture_output=True, **options)

    def dksvd(self, host, command, *words, proxy=None):
        return self.run(host, *COMMAND, command, self.root / host, *words, proxy=proxy)

    def start(self, host, *words):
        with (self.root / f"{host}.log").open("a") as log:
            process = subprocess.Popen(**self._inside(host, words), stdout=log, stderr=log)
        self._held.callback(process.wait)
        self._held.callback(process.kill)
        self.running[host] = process
        return process

    def log(self, host):
        return (self.root / f"{host}.log").read_text()

    def firewall(self, host, inbound="", outbound="accept"):
        """Drops every new connection that the given rules do not accept."""
        chains = [
            f"chain {hook} {{ type filter hook {hook} priority 0; policy drop\n"
            f"ct state established accept\n{rule}\n}}\n"
            for hook, rule in [("input", inbound), ("output", outbound)]
        ]
        rules = f"table inet filter {{\n{''.join(chains)}}}\n"
        self.run(host, "nft", "-f", "-", input=rules, check=True)

    def connections(self, host):
        """The hosts with which this one has an open TCP connection."""
        listed = self.run(host, "ss", "-Htn", "state", "established", check=True).stdout
        far_ends = {line.split()[3].rpartition(":")[0] for line in listed.splitlines()}
        return {other for other, ip in IP.items() if {ip, f"[::ffff:{ip}]"} & far_ends}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """`open` admits connections. `shut` has an address, but drops them. The rest have a proxy."""
    root, (x, y) = tmp_path_factory.mktemp("firewalls"), blobs()
    addresses = {site: None if site in PROXIES else f"{IP[site]}:7000" for site in SITES}
    provision(root, addresses, f"{IP['relay']}:443")
    with ExitStack() as held:
        network = Network(root, held)
        network.firewall("relay", "tcp dport 443 accept", outbound="")
        network.firewall("shut")
        for host in PROXIES:
            network.firewall(host, outbound=f"ip daddr {IP['proxy']} accept")
        for port, login in (3128, ""), (3129, f"BasicAuth clinic {PASSWORD}\n"):
            settings = root / f"tinyproxy-{port}.conf"
            settings.write_text(f"Port {port}\nTimeout 600\nConnectPort 443\n{login}")
            network.start("proxy", "tinyproxy", "-d", "-c", settings)
        network.start("relay", *COMMAND, "relay", root / "relay")
        for number, site in enumerate(SITES):
            np.savez(data := root / f"{site}.npz", x=x[number::4], y=y[number::4])
            network.start(site, *COMMAND, "serve", root / site, "--data", data, "--no-compare")
        wait_until(lambda: all("relay connected" in network.log(site) for site in SITES), 180)
        yield network


def test_the_firewalls_hold_and_a_site_without_an_address_has_no_port(network):
    for site in "proxied", "password":
        assert network.run(site, "ss", "-Hltun", check=True).stdout == ""
    assert network.dksvd("shut", "status", "--at", f"{IP['shut']}:7000").returncode == 1
    unproxied = network.run(
        "proxied", "env", "no_proxy=*", *COMMAND, "status", network.root / "proxied"
    )
    assert "allow outbound connections to it, or set https_proxy" in unproxied.stdout


def test_check_finds_nothing_amiss(network):
    checked = network.dksvd("coordinator", "check", *JOB)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_a_run_uses_the_direct_link_and_survives_a_killed_and_a_frozen_relay(network):
    root, out = network.root, network.root / "model.dksvd"
    train = "train", root / "coordinator", *JOB, "--iterations", "300", "--out", out, "--json"
    training = network.start("coordinator", *COMMAND, *train)

    def await_attempt(number):
        def started():
            assert training.poll() is None, network.log("coordinator")
            return all(network.log(site).count('"started"') >= number for site in SITES)

        wait_until(started)

    await_attempt(1)
    assert network.connections("shut") >= {"open", "relay"}
    assert network.connections("password") == {"proxy"}
    network.running["relay"].kill()
    network.running["relay"].wait()
    relay = network.start("relay", *COMMAND, "relay", root / "relay")

    await_attempt(2)
    recoveries = network.log("coordinator").count("Recovering")
    relay.send_signal(signal.SIGSTOP)
    wait_until(lambda: network.log("coordinator").count("Recovering") > recoveries)
    relay.send_signal(signal.SIGCONT)

    assert training.wait() == 0, network.log("coordinator")
    result = json.loads(network.log("coordinator").splitlines()[-1])
    assert result["recoveries"] >= 2 and not result["dropped"]
    models = [out, *(root / site / "model.dksvd" for site in SITES)]
    assert len({Model.load(path).fingerprint for path in models}) == 1


def test_a_wrong_password_is_named_and_no_password_is_shown(network):
    for login in "clinic:not-this-one@", "":
        refused = network.dksvd("password", "status", proxy=f"http://{login}{IP['proxy']}:3129")
        assert refused.returncode == 1 and "wants a user and password" in refused.stdout
        assert "not-this-one" not in refused.stdout + refused.stderr
    assert network.dksvd("password", "status").returncode == 0
    written = [*network.root.glob("*/audit.jsonl"), *network.root.glob("*.log")]
    assert [p.name for p in written if PASSWORD in p.read_text() and p.name != "proxy.log"] == []
