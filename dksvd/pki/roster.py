"""The roster: the members that a site trusts, with their keys pinned. Only its owner changes it."""

import hashlib
import ipaddress
import re
import socket
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dksvd.base.errors import DksvdError
from dksvd.base.records import Record
from dksvd.base.settings_files import to_toml
from dksvd.base.storage import write_atomically

COORDINATOR, AUTHORITY, RELAY = "coordinator", "authority", "relay"
NO_KEY = "0" * 64


def check_name(name: str) -> str:
    """Names become folder names and go into certificates, which allow 64 characters."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise DksvdError(f"{name!r} is no site name: use up to 64 letters, digits, '_', '.' or '-'")
    if name.lower() in (COORDINATOR, AUTHORITY):
        raise DksvdError(f"a site cannot be called {name!r}")
    return name


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]{1,253})):(\d{1,5})", address, re.ASCII)
    if not found or int(found[3]) > 65535:
        raise DksvdError(f"{address!r} is not HOST:PORT; write IPv6 as [::1]:7000")
    return found[1] or found[2], int(found[3])


def check_address(address: str) -> str:
    host, port = split_address(address)
    try:
        nowhere = ipaddress.ip_address(host).is_unspecified
    except ValueError:
        nowhere = False
    if nowhere or port == 0:
        raise DksvdError(f"{address} cannot be dialled: give the address that the others reach")
    return address


def listen_address(address: str) -> str:
    """The port on every interface, since a public name is often not the machine's own."""
    host, port = split_address(address)
    if host in ("localhost", "::1") or host.startswith("127."):
        return address
    return f"[::]:{port}" if socket.has_dualstack_ipv6() else f"0.0.0.0:{port}"


SiteName = Annotated[str, AfterValidator(check_name)]
Address = Annotated[str, AfterValidator(check_address)]
Hex32 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Member(Record):
    name: SiteName
    address: Address | None = None  # A site without one is reached through the relay.
    tls_key: Hex32  # SHA-256 of the certificate's public key
    mask_key: Hex32  # X25519


class Relay(Record):
    address: Address
    tls_key: Hex32


class Roster(Record):
    version: Literal[1, 2] = 2  # Version 1 has no relay.
    coordinator_tls_key: Hex32
    relay: Relay | None = None
    site: tuple[Member, ...] = ()

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        names = Counter(member.name.lower() for member in self.site)
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"the site {twice[0]} is listed twice")
        if self.relay and RELAY in names:
            raise ValueError(f"a federation with a relay cannot have a site called {RELAY}")
        if not self.relay and (hidden := [m.name for m in self.site if m.address is None]):
            raise ValueError(f"{hidden[0]} has no address, so the federation needs a relay first")
        return self

    @property
    def members(self) -> dict[str, Member]:
        return {member.name: member for member in self.site}

    @property
    def addresses(self) -> dict[str, str | None]:
        return {member.name: member.address for member in self.site}

    @property
    def pins(self) -> dict[str, str]:
        """The TLS key of each member, the coordinator among them. The relay is no member."""
        return {m.name: m.tls_key for m in self.site} | {COORDINATOR: self.coordinator_tls_key}

    def including(self, *members: Member) -> Self:
        return self.replace(site=tuple((self.members | {m.name: m for m in members}).values()))

    def with_relay(self, relay: Relay) -> Self:
        return self.replace(version=2, relay=relay)

    def digest(self, sites: Iterable[str]) -> bytes:
        """Of the keys alone: two sites may well reach a third at different addresses."""
        members = self.members
        keys = [(name, members[name].tls_key, members[name].mask_key) for name in sorted(sites)]
        return hashlib.sha256(repr(keys).encode()).digest()

    def save(self, *paths: Path) -> None:
        head = "# Whom this folder trusts. Delete a [[site]] to remove it; no restart is needed.\n"
        # A written `site = []` would clash with a [[site]] that the owner adds by hand.
        text = head + to_toml(self).replace("site = []\n", "")
        for path in paths:
            write_atomically(path, text)
