import argparse
from contextlib import closing
from pathlib import Path

from dksvd.files.locations import stamp
from dksvd.files.tables import is_images
from dksvd.pki.certificates import SITE
from dksvd.pki.folder import Folder
from dksvd_cli import options
from site_server.daemon import default_listen, serve
from site_server.dataset import Dataset, EncodingWatch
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
    folder, watch = Folder(args.folder, SITE), EncodingWatch()
    cache = getattr(args, "cache", folder.path / "features")
    reading = options.reading_of(args, cache=cache, progress=watch)
    locations = [location for location in (args.data, args.test) if location]
    dataset = Dataset(
        read=lambda: options.read_site(args.data, args.test, reading),
        # Images can change while their table or folder seems the same, so each job looks at them.
        stamp=object if reading.image or is_images(args.data) else lambda: [*map(stamp, locations)],
        missing=reading.missing,
        watch=watch,
    )
    with closing(dataset):
        host = Host(folder, dataset, not args.no_compare, Metrics(args.metrics))
        serve(host, args.listen or default_listen(folder))
