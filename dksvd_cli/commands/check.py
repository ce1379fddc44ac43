import argparse
from dataclasses import asdict
from pathlib import Path

from coordinator.preflight import Opening, check
from dksvd.methods import make_job
from dksvd.pki.folder import Folder
from dksvd.pki.roster import COORDINATOR, RELAY, Relay
from dksvd_cli import options
from dksvd_cli.output import show, table_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR/coordinator")
    parser.add_argument(
        "--no-model-copy", action="store_true", help="the run will be started without --out"
    )
    options.add_job_options(parser)


def _firewall_lines(openings: list[Opening], relay: Relay | None) -> list[str]:
    rows = [["site", "inbound TCP", "must be open to", "neighbours"]]
    for opening in openings:
        inbound = [opening.address, COORDINATOR] if opening.address else ["none", "nobody"]
        rows.append([opening.site, *inbound, ", ".join(opening.neighbours)])
    if relay is None:
        return [
            *table_lines(rows),
            "Of two neighbours, at least one must open its port to the other.",
        ]
    rows[0][2] = "open to"
    return [
        *table_lines([*rows, [RELAY, relay.address, "every member", ""]]),
        f"Every member dials out to {relay.address}, through https_proxy if that is set.",
        "A site's own port is optional: what cannot connect directly goes through the relay.",
    ]


def run(args: argparse.Namespace) -> int:
    job = make_job(**options.job_settings(args))
    folder = Folder(args.folder, COORDINATOR)
    findings, openings = check(folder, job, not args.no_model_copy)
    relay = folder.roster().relay
    lines = [
        *_firewall_lines(openings, relay),
        "",
        *(f"{finding.where}: {finding.text}" for finding in findings),
        f"Found {len(findings)} fault(s)." if findings else "All is ready for this job.",
    ]
    fields = {"findings": list(map(asdict, findings)), "firewall": list(map(asdict, openings))}
    show(args.json, {"ok": not findings, **fields, "relay": relay and relay.address}, lines)
    return bool(findings)
