import argparse
from pathlib import Path

from dksvd.base.settings_files import to_toml
from dksvd.base.storage import write_atomically
from dksvd.pki.roster import COORDINATOR, RELAY
from dksvd_cli.output import show
from dksvd_cli.provisioning import parse_site, prepare_member


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "member",
        metavar="NAME[=HOST:PORT]",
        help=f"a site, which dials out to the relay if it has no address; "
        f"{RELAY}=HOST:PORT; or the word {COORDINATOR}",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="its own folder")
    parser.epilog = "Keys that the folder already has are kept, so this also renews a certificate."


def run(args: argparse.Namespace) -> None:
    name, address = (COORDINATOR, None) if args.member == COORDINATOR else parse_site(args.member)
    path = args.out / "request.toml"
    write_atomically(path, to_toml(prepare_member(args.out, name, address)))
    show(args.json, {"request": str(path)}, [f"Send {path} to the authority. It holds no secret."])
