import argparse
from pathlib import Path

from dksvd.pki.certificates import SITE
from dksvd.pki.folder import Folder
from dksvd_cli.output import show
from site_server.consent import Approvals
from site_server.logs import AuditLog


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR/NAME")
    parser.add_argument("code", nargs="?", metavar="CODE", help="approve this job for one run")


def run(args: argparse.Namespace) -> None:
    approvals = Approvals(Folder(args.folder, SITE).path)
    if args.code:
        approvals.approve(args.code)
        AuditLog(args.folder).record("approved", code=args.code)
        show(args.json, {"approved": args.code}, [f"Job {args.code} may run once."])
        return
    jobs = approvals.pending()
    lines = [f"{code}  {job.model_dump_json(exclude_defaults=True)}" for code, job in jobs.items()]
    fields = {code: job.model_dump(mode="json") for code, job in jobs.items()}
    show(args.json, {"pending": fields}, lines or ["No job is waiting."])
