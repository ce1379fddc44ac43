import argparse
from pathlib import Path

from dksvd.base.errors import DksvdError
from dksvd.base.settings_files import read_settings
from dksvd.pki.certificates import VALID_DAYS
from dksvd.pki.enrolment import Authority, Request
from dksvd.pki.folder import ROSTER
from dksvd_cli.output import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("authority", type=Path, metavar="DIR/authority")
    parser.add_argument("request", type=Path, metavar="REQUEST")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="for the reply")
    parser.add_argument("--days", type=int, default=VALID_DAYS, help="default %(default)s")
    parser.add_argument("--replace", action="store_true", help="give a member's name to new keys")


def run(args: argparse.Namespace) -> None:
    if not 1 <= args.days <= 3650:
        raise DksvdError("--days must be 1 to 3650")
    request = read_settings(args.request, Request)
    Authority(args.authority).sign(request, args.out, args.days, args.replace)
    lines = [
        f"Signed {request.name}. Copy the files in {args.out} into its folder.",
        "Unless this only renews a certificate, the coordinator, every site and any relay need "
        f"the new {args.authority / ROSTER}.",
    ]
    show(args.json, {"name": request.name, "out": str(args.out)}, lines)
