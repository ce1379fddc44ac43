import argparse
from dataclasses import asdict
from pathlib import Path

from coordinator.preflight import Opening, check
from dksvd.data.columns import Columns
from dksvd.data.encoding import Encoding
from dksvd.data.table import counterparts
from dksvd.engine.job import Job
from dksvd.methods import make_job
from dksvd.pki.folder import Folder
from dksvd.pki.roster import COORDINATOR, RELAY, Relay
from dksvd.report.text import counted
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
    folder, agreed = Folder(args.folder, COORDINATOR), [Columns(label=None, numbers=())]
    findings, openings = check(folder, job, not args.no_model_copy, agreed.append)
    encoding = Encoding(columns=agreed[-1])
    relay = folder.roster().relay
    lines = [
        *_firewall_lines(openings, relay),
        "",
        *encoding.column_lines(),
        *_levels_advice(job, encoding.columns),
        *(f"{finding.where}: {finding.text}" for finding in findings),
        f"Found {counted(len(findings), 'fault')}." if findings else "All is ready for this job.",
    ]
    fields = {"findings": list(map(asdict, findings)), "firewall": list(map(asdict, openings))}
    extras = {"columns": encoding.column_notes(), "relay": relay and relay.address}
    show(args.json, {"ok": not findings, **fields, **extras}, lines)
    return bool(findings)


def _levels_advice(job: Job, columns: Columns) -> list[str]:
    listed = counterparts(columns.texts, job.levels)
    unlisted = [repr(name) for name in columns.texts if name not in listed]
    if not job.epsilon or not unlisted:
        return []
    return [
        "Under --epsilon a category is kept only if one site holds hundreds of its rows. To keep "
        f"all, give --levels COLUMN=a,b,c for {', '.join(unlisted)}."
    ]
