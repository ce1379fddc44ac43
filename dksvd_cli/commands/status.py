import argparse
from pathlib import Path
from typing import Any

from coordinator.polling import statuses
from dksvd.base.errors import DksvdError
from dksvd.pki.folder import Folder
from dksvd.pki.roster import COORDINATOR, RELAY
from dksvd.wire.diagnosis import Diagnosis
from dksvd.wire.relay.client import relay_fault
from dksvd_cli.output import show, table_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="the coordinator's, or a site's"
    )
    parser.add_argument(
        "--at", metavar="HOST:PORT", help="where a site reaches its own daemon, without the relay"
    )


def run(args: argparse.Namespace) -> int:
    folder = Folder(args.folder)
    if folder.identity.role == RELAY:
        raise DksvdError("the relay may call nobody: give the coordinator's folder, or a site's")
    roster = folder.roster()
    addresses = roster.addresses
    if folder.name != COORDINATOR:
        if folder.name not in addresses:
            raise DksvdError(f"{folder.name} is not in its own roster.toml")
        addresses = {folder.name: args.at or addresses[folder.name]}
    sites: dict[str, Any] = {}
    rows, faults = [["site", "run", "step", "stage", "phase", "waiting for"]], []
    for site, reply in statuses(folder, addresses, direct=bool(args.at)).items():
        if isinstance(reply, Diagnosis):
            sites[site] = {"fault": str(reply)}
            faults.append(f"{site}: {reply}")
            continue
        fields = {name: getattr(reply, name) for name in ("run", "step", "stage", "phase")}
        sites[site] = fields | {"waiting_for": list(reply.waiting_for)}
        cells = [*fields.values(), ", ".join(reply.waiting_for)]
        # A site that is still joining has a phase, but no run yet.
        rows.append([site, *(cells if reply.run or reply.phase else ["idle", "", "", "", ""])])
    lines, relay = table_lines(rows), None
    if roster.relay and not args.at:
        relay = {"address": roster.relay.address}
        if fault := relay_fault(folder, roster.relay):
            relay["fault"] = str(fault)
            faults.insert(0, f"{RELAY}: {fault}")
        else:
            lines.append(f"The relay at {roster.relay.address} answers.")
    show(args.json, {"sites": sites, "relay": relay}, [*lines, *faults])
    return bool(faults)
