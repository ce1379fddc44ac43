"""Folders for members: the library's keys and certificates, with the daemon's policy."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from dksvd.base.errors import DksvdError
from dksvd.base.settings_files import read_settings
from dksvd.pki.enrolment import Authority, Request, make_request
from dksvd.pki.folder import CA_KEY, ROSTER, TLS_CERTIFICATE
from dksvd.pki.roster import (
    AUTHORITY,
    COORDINATOR,
    NO_KEY,
    RELAY,
    Roster,
    check_address,
    check_name,
)
from site_server.policy import POLICY, Policy


def parse_site(text: str) -> tuple[str, str | None]:
    name, equals, address = text.partition("=")
    if not equals and ":" in name:
        raise DksvdError(f"{text!r} is not NAME or NAME=HOST:PORT")
    return check_name(name.strip()), check_address(address.strip()) if equals else None


def prepare_member(folder: Path, name: str, address: str | None) -> Request:
    request = make_request(folder, name, address)
    if request.mask_key and not (folder / POLICY).exists():
        (folder / POLICY).write_text(Policy.template(), "utf-8")
    return request


def _require_reachable(
    roster: Roster, addresses: Mapping[str, str | None], relay: str | None
) -> None:
    """Checked before anything is written."""
    taken = [name for name in addresses if name.lower() == RELAY and name not in roster.members]
    if taken or (relay and RELAY in map(str.lower, roster.members)):
        raise DksvdError(f"a site cannot be called {RELAY!r}: that name is for --relay HOST:PORT")
    hidden = [name for name, address in addresses.items() if address is None]
    if hidden and not (relay or roster.relay):
        raise DksvdError(
            f"{hidden[0]} has no address: write NAME=HOST:PORT, or give it a --relay to dial out to"
        )


def provision(
    out: Path, addresses: Mapping[str, str | None], relay: str | None = None
) -> list[str]:
    """Make what is missing and keep every key that exists. Returns the new members."""
    known = (out / AUTHORITY / CA_KEY).exists()
    if not known and any(out.glob(f"*/{TLS_CERTIFICATE}")):
        raise DksvdError(
            f"{out} has members but no {AUTHORITY}/: bring it back, or use a new --out"
        )
    roster = Authority(out / AUTHORITY).roster() if known else Roster(coordinator_tls_key=NO_KEY)
    _require_reachable(roster, addresses, relay)
    authority = Authority(out / AUTHORITY) if known else Authority.create(out / AUTHORITY)
    new: dict[str, str | None] = {COORDINATOR: None} if roster.coordinator_tls_key == NO_KEY else {}
    if relay and not roster.relay:
        new[RELAY] = relay
    enrolled = roster.addresses
    new |= {name: address for name, address in addresses.items() if name not in enrolled}
    for name, address in new.items():
        roster = authority.certify(roster, prepare_member(out / name, name, address), out / name)
    members = roster.members
    changed = [
        members[name].replace(address=address)
        for name, address in addresses.items()
        if name in new or enrolled[name] != address
    ]

    def updated(own: Roster) -> Roster:
        """Only these entries are written, so an owner's own edits to a roster stay."""
        if roster.relay and (relay or not own.relay):
            own = own.with_relay(roster.relay.replace(address=relay or roster.relay.address))
        return own.including(*changed)

    alike = defaultdict(list)  # Most rosters are equal, and a long one is slow to parse and write.
    for name in {COORDINATOR, RELAY, *members} - new.keys() if changed or relay else ():
        if (path := out / name / ROSTER).exists():
            alike[path.read_bytes()].append(path)
    for paths in alike.values():
        updated(read_settings(paths[0], Roster)).save(*paths)
    if new or changed or relay:
        # The authority's comes last, so that running an interrupted command again finishes it.
        updated(roster).save(*(out / name / ROSTER for name in (*new, AUTHORITY)))
    return [*new]
