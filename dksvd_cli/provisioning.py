"""Folders for members: the library's keys and certificates, with the daemon's policy."""

from collections.abc import Mapping
from functools import reduce
from pathlib import Path

from dksvd.base.errors import DksvdError
from dksvd.base.settings_files import read_settings
from dksvd.pki.enrolment import Authority, Request, make_request
from dksvd.pki.folder import CA_KEY, ROSTER, TLS_CERTIFICATE
from dksvd.pki.roster import (
    AUTHORITY,
    COORDINATOR,
    NO_KEY,
    Roster,
    check_address,
    check_name,
)
from site_server.policy import POLICY, Policy


def parse_site(text: str) -> tuple[str, str]:
    name, equals, address = text.partition("=")
    if not equals:
        raise DksvdError(f"{text!r} is not NAME=HOST:PORT")
    return check_name(name.strip()), check_address(address.strip())


def prepare_member(folder: Path, name: str, address: str | None) -> Request:
    request = make_request(folder, name, address)
    if name != COORDINATOR and not (folder / POLICY).exists():
        (folder / POLICY).write_text(Policy.template(), "utf-8")
    return request


def provision(out: Path, addresses: Mapping[str, str]) -> list[str]:
    """Make what is missing and keep every key that exists. Returns the new members."""
    known = (out / AUTHORITY / CA_KEY).exists()
    if not known and any(out.glob(f"*/{TLS_CERTIFICATE}")):
        raise DksvdError(
            f"{out} has members but no {AUTHORITY}/: bring it back, or use a new --out"
        )
    authority = Authority(out / AUTHORITY) if known else Authority.create(out / AUTHORITY)
    roster, new = authority.roster(), []
    if roster.coordinator_tls_key == NO_KEY:
        authority.sign(prepare_member(out / COORDINATOR, COORDINATOR, None), out / COORDINATOR)
        new.append(COORDINATOR)
    for name, address in addresses.items():
        if name not in roster.members:
            authority.sign(prepare_member(out / name, name, address), out / name)
            new.append(name)
    members = authority.roster().members
    changed = [
        members[name].replace(address=address)
        for name, address in addresses.items()
        if name in new or members[name].address != address
    ]
    # Only these entries are written, so an owner's own edits to a roster stay.
    for name in (AUTHORITY, COORDINATOR, *members) if changed else ():
        if (path := out / name / ROSTER).exists():
            reduce(Roster.including, changed, read_settings(path, Roster)).save(path)
    return new
