import argparse
from dataclasses import asdict
from pathlib import Path

from coordinator.preflight import check
from dksvd.methods import make_job
from dksvd.pki.folder import Folder
from dksvd.pki.roster import COORDINATOR
from dksvd_cli import options
from dksvd_cli.output import show, table_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR/coordinator")
    parser.add_argument(
        "--no-model-copy", action="store_true", help="the run will be started without --out"
    )
    options.add_job_options(parser)


def run(args: argparse.Namespace) -> int:
    job = make_job(**options.job_settings(args))
    findings, openings = check(Folder(args.folder, COORDINATOR), job, not args.no_model_copy)
    firewall = [[o.site, o.address, COORDINATOR, ", ".join(o.neighbours)] for o in openings]
    lines = [
        *table_lines([["site", "inbound TCP", "must be open to", "neighbours"], *firewall]),
        "Of two neighbours, at least one must open its port to the other.",
        "",
        *(f"{finding.where}: {finding.text}" for finding in findings),
        f"Found {len(findings)} fault(s)." if findings else "All is ready for this job.",
    ]
    fields = {"findings": list(map(asdict, findings)), "firewall": list(map(asdict, openings))}
    show(args.json, {"ok": not findings, **fields}, lines)
    return bool(findings)
