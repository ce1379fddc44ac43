import argparse
from pathlib import Path

from dksvd.files.locations import stamp
from dksvd.pki.certificates import SITE
from dksvd.pki.folder import Folder
from dksvd_cli import options
from site_server.daemon import default_listen, serve
from site_server.dataset import Dataset
from site_server.host import Host
from site_server.logs import Metrics


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR/NAME")
    parser.add_argument("--data", required=True, metavar="FILE", help=options.DATA)
    parser.add_argument("--test", metavar="FILE", help="test rows, in place of a share")
    parser.add_argument("--listen", metavar="HOST:PORT", help="default: the roster's port, if any")
    parser.add_argument("--metrics", metavar="HOST:PORT", help="serve Prometheus metrics there")
    parser.add_argument(
        "--no-compare", action="store_true", help="after a run, do not also train alone to compare"
    )
    options.add_reading_options(parser)


def run(args: argparse.Namespace) -> None:
    folder, reading = Folder(args.folder, SITE), options.reading_of(args)
    dataset = Dataset(
        read=lambda: options.read_site(args.data, args.test, reading),
        stamp=lambda: [stamp(location) for location in (args.data, args.test) if location],
        missing=reading.missing,
    )
    host = Host(folder, dataset, not args.no_compare, Metrics(args.metrics))
    serve(host, args.listen or default_listen(folder))
