import argparse
from pathlib import Path

from dksvd.base.errors import DksvdError
from dksvd.pki.roster import AUTHORITY, COORDINATOR, RELAY, check_address
from dksvd_cli.output import show
from dksvd_cli.provisioning import parse_site, provision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--site",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME[=HOST:PORT]",
        help="a site, and the address at which the others reach it; a site without one dials out "
        "to the relay; leave out sites that will make their own keys with `dksvd request`",
    )
    parser.add_argument("--relay", metavar="HOST:PORT", help="where all members reach a relay")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.epilog = (
        "Run it again on the same DIR to add or move a site or the relay. All keys stay."
    )


def run(args: argparse.Namespace) -> None:
    sites = list(map(parse_site, args.site))
    relay = None if args.relay is None else check_address(args.relay.strip())
    addresses = [address for _, address in sites if address]
    if relay in addresses:
        raise DksvdError(f"a site and the relay have the address {relay}")
    for part, given in ("name", [name.lower() for name, _ in sites]), ("address", addresses):
        if twice := [item for item in given if given.count(item) > 1]:
            raise DksvdError(f"two sites have the {part} {twice[0]}")
    new = provision(args.out, dict(sites), relay)
    made = [AUTHORITY, *new] if COORDINATOR in new else new
    lines = [
        f"New folders in {args.out}: {', '.join(made) or 'none'}.",
        "Give each member its own folder alone, and keep authority/ away from all of them.",
    ]
    if COORDINATOR not in new:
        lines.append("Members that already have theirs need the new authority/roster.toml.")
        if RELAY in new:
            lines.append("Restart each site that is running, so that it connects to the relay.")
    show(args.json, {"out": str(args.out), "new": new}, lines)
