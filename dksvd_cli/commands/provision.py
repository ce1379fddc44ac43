import argparse
from pathlib import Path

from dksvd.base.errors import DksvdError
from dksvd.pki.roster import COORDINATOR
from dksvd_cli.output import show
from dksvd_cli.provisioning import parse_site, provision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--site",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME=HOST:PORT",
        help="a site, and the address at which the others reach it; leave out sites that will "
        "make their own keys with `dksvd request`",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.epilog = "Run it again on the same DIR to add or move a site. No existing key changes."


def run(args: argparse.Namespace) -> None:
    sites = list(map(parse_site, args.site))
    for part, given in ("name", [n.lower() for n, _ in sites]), ("address", [a for _, a in sites]):
        if twice := [item for item in given if given.count(item) > 1]:
            raise DksvdError(f"two sites have the {part} {twice[0]}")
    new = provision(args.out, dict(sites))
    lines = [
        f"New folders in {args.out}: {', '.join(new) or 'none'}.",
        "Give each member its own folder alone, and keep authority/ away from all of them.",
    ]
    if COORDINATOR not in new:
        lines.append("Members that already have theirs need the new authority/roster.toml.")
    show(args.json, {"out": str(args.out), "new": new}, lines)
