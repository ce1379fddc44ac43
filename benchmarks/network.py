"""Hosts in network namespaces on this machine, each behind a link of limited speed. It needs root.

Every host has a link to one router, which has no way out. `tc tbf` limits each link in both
directions. Not every kernel has netem, so the router delays packets with this module, run as a
script: python network.py SECONDS
"""

import fcntl
import json
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

_PREFIX, _ROUTER, _DELAY_DEVICE = "dkb", "router", "delay"
# After a pause, a token bucket lets so many bytes pass at once, which flatters short messages.
_BURST_BYTES = 16_384
_MAX_PACKET_BYTES = 14_336  # the segments that the kernel moves as one must fit in the bucket
# From linux/if_tun.h. With these the kernel hands over several segments as one packet.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADER, _CHECKSUM_AND_TSO = 0x0001 | 0x1000 | 0x4000, 0x01 | 0x02


class Network:
    def __init__(self, running: ExitStack) -> None:
        if os.geteuid():
            raise SystemExit("network namespaces need root: run this table with sudo")
        self.addresses: dict[str, str] = {}
        self._running = running
        self._add_namespace(_ROUTER)
        self.run(_ROUTER, "sysctl -w net.ipv4.ip_forward=1")
        self.run(_ROUTER, "sysctl -w net.ipv4.conf.all.rp_filter=0")
        self.run(_ROUTER, "sysctl -w net.ipv4.conf.default.rp_filter=0")

    def run(self, host: str, command: str) -> str:
        words = ["ip", "netns", "exec", _namespace(host), *command.split()]
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout

    def start(self, host: str, *words: object, **options: Any) -> subprocess.Popen[bytes]:
        """A process on that host, which ends with the network at the latest."""
        command = ["ip", "netns", "exec", _namespace(host), *map(str, words)]
        process = self._running.enter_context(subprocess.Popen(command, **options))
        self._running.callback(process.kill)
        return process

    def sent_bytes(self, host: str) -> int:
        """As its network card counts them, so with TLS, TCP and acknowledgements."""
        (link,) = json.loads(self.run(host, "ip -json -stats link show eth0"))
        return int(link["stats64"]["tx"]["bytes"])

    def add_host(self, host: str, megabits: int | None) -> None:
        subnet, port = f"10.77.{len(self.addresses)}", f"port{len(self.addresses)}"
        self.addresses[host] = f"{subnet}.2"
        self._add_namespace(host)
        self.run(_ROUTER, f"ip link add {port} type veth peer name eth0 netns {_namespace(host)}")
        bucket = f"tbf rate {megabits}mbit burst {_BURST_BYTES} latency 100ms"
        for end, device, number in (_ROUTER, port, 1), (host, "eth0", 2):
            self.run(end, f"ip address add {subnet}.{number}/24 dev {device}")
            self.run(end, f"ip link set {device} up")
            if megabits:
                self.run(end, f"ip link set {device} gso_max_size {_MAX_PACKET_BYTES}")
                self.run(end, f"tc qdisc add dev {device} root {bucket}")
        self.run(host, f"ip route add default via {subnet}.1")

    def delay(self, seconds: float) -> None:
        """Every packet from a host goes through the delay line before it is routed."""
        self.run(_ROUTER, f"ip tuntap add {_DELAY_DEVICE} mode tun")
        self.run(_ROUTER, f"ip link set {_DELAY_DEVICE} txqueuelen 10000 up")
        self.run(_ROUTER, f"ip route add default dev {_DELAY_DEVICE} table 1")
        for number in range(len(self.addresses)):
            self.run(_ROUTER, f"ip rule add iif port{number} table 1")
        self.start(_ROUTER, sys.executable, "-P", __file__, seconds)

    def _add_namespace(self, host: str) -> None:
        subprocess.run(["ip", "netns", "add", _namespace(host)], check=True)
        self._running.callback(subprocess.run, ["ip", "netns", "delete", _namespace(host)])
        self.run(host, "ip link set lo up")


@contextmanager
def network(megabits: Mapping[str, int | None], round_trip: float = 0.0) -> Iterator[Network]:
    """Hosts with links of these speeds, and this round trip in seconds between any two."""
    with ExitStack() as running:
        hosts = Network(running)
        for host, speed in megabits.items():
            hosts.add_host(host, speed)
        if round_trip:
            hosts.delay(round_trip / 2)
        yield hosts


def _namespace(host: str) -> str:
    return f"{_PREFIX}-{os.getpid()}-{host}"


def _delay_line(seconds: float) -> None:
    """Hand each packet back to the kernel so much later."""
    device = os.open("/dev/net/tun", os.O_RDWR)
    request = struct.pack("16sH22x", _DELAY_DEVICE.encode(), _TUN_WITH_OFFLOAD_HEADER)
    fcntl.ioctl(device, _TUNSETIFF, request)
    fcntl.ioctl(device, _TUNSETOFFLOAD, _CHECKSUM_AND_TSO)
    held: deque[tuple[float, bytes]] = deque()
    while True:
        pause = max(0, held[0][0] - time.monotonic()) if held else None
        if select.select([device], [], [], pause)[0]:
            held.append((time.monotonic() + seconds, os.read(device, 2**17)))
        while held and held[0][0] <= time.monotonic():
            os.write(device, held.popleft()[1])


if __name__ == "__main__":
    _delay_line(float(sys.argv[1]))
