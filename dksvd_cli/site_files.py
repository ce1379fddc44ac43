"""Several files as sites, or one file divided among sites: what simulate and audit start from."""

import argparse
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from dksvd.base.errors import DksvdError, quoted
from dksvd.base.limits import MAX_SITES
from dksvd.data.columns import column_texts, find_column
from dksvd.data.partition import PARTITIONS, partition
from dksvd.data.schema import Schema
from dksvd.data.table import SiteTables, Table, Written, value_key
from dksvd.engine.job import Job
from dksvd.engine.offers import label_column
from dksvd.files.locations import is_url, short_name
from dksvd.pki.roster import AUTHORITY, COORDINATOR
from dksvd_cli.options import add_job_options, add_reading_options, read_site, reading_of
from dksvd_cli.output import say

DEFAULT_SITES = 3
OWN_CODES = "--missing FILE:COLUMN=CODE declares a code for one of the files alone."


def add_site_file_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="a file, folder or database URL for each site"
    )
    parser.add_argument("--sites", type=int, help="divide one file among so many (default 3)")
    parser.add_argument("--partition", choices=PARTITIONS, help="how to divide it (default iid)")
    add_job_options(parser)
    add_reading_options(parser)
    parser.epilog = OWN_CODES


def load_sites(args: argparse.Namespace, job: Job) -> dict[str, SiteTables]:
    if len(args.files) > 1 and (args.sites is not None or args.partition):
        raise DksvdError("--sites and --partition divide one file; several files are one site each")
    if not 1 <= (count := DEFAULT_SITES if args.sites is None else args.sites) <= MAX_SITES:
        raise DksvdError(f"--sites must be 1 to {MAX_SITES:,}")
    if len(sites := read_sites(args, job)) > 1:
        return sites
    return divide(*sites.popitem()[1], job, count, args.partition or "iid")


def read_sites(args: argparse.Namespace, job: Job) -> dict[str, SiteTables]:
    """One for each file."""
    places = [path if is_url(path) else os.path.realpath(path) for path in args.files]
    for path, place in zip(args.files, places, strict=True):
        if places.count(place) > 1:
            raise DksvdError(f"{short_name(path)} is given twice, but each site needs its own rows")
    sites = {}
    for name, path in zip(_site_names(args.files), args.files, strict=True):
        own = [code for files, code in _codes(args) if not files or path in files]
        reading = reading_of(args, missing=own)
        table, test = read_site(path, None, reading)
        sites[name] = _for_job(table, job), test
    warn_of_unused_renames(job, sites.values())
    return sites


def warn_of_unused_renames(job: Job, sites: Iterable[SiteTables]) -> None:
    """This is no error, since one job may serve files that each lack some of its labels."""
    if not job.label_map:
        return
    held: dict[str, str] = {}
    for table in (table for own in sites for table in own if table is not None):
        if label := find_column(table, job.label or table.label or ""):
            held |= {value_key(value): value for value in column_texts(table, label).values}
    if held and (unused := [old for old in job.label_map if value_key(old) not in held]):
        say(
            f"Warning: --label-map renames {quoted(unused)}, which no row has. "
            f"The labels are {quoted(sorted(held.values()))}."
        )


def _for_job(table: Table, job: Job) -> Table:
    """Without the written text that the job cannot need, which a daemon would have to be sent."""
    named = {find_column(table, name) for name in (job.label, job.group, *job.categorical) if name}
    kept = [name for name in table.written if name in named or name in table.texts]
    return replace(table, written=Written(kept, table.written.__getitem__))


def common_codes(args: argparse.Namespace) -> list[str]:
    """The --missing codes that hold for every file."""
    return [code for files, code in _codes(args) if not files or len(args.files) == 1]


def _codes(args: argparse.Namespace) -> list[tuple[list[str], str]]:
    codes = []
    for entry in getattr(args, "missing", ()):
        prefix, _, code = entry.partition(":")
        files = [
            path
            for path in args.files
            if code and prefix in (path, str(Path(path)), short_name(path), _stem(path))
        ]
        # A column's name or a code may have a colon too, but hardly after a file's ending.
        suffix = Path(prefix).suffix.lower()
        if code and suffix and not files and any(p.lower().endswith(suffix) for p in args.files):
            names = quoted([*map(short_name, args.files)])
            raise DksvdError(f"--missing names the file {prefix!r}, but the files are {names}")
        codes.append((files, code if files else entry))
    return codes


def _stem(location: str) -> str:
    return Path(short_name(location)).stem


def _site_names(files: list[str]) -> list[str]:
    """The files' own names, if they can serve."""
    names = [re.sub(r"[^A-Za-z0-9_.-]", "_", _stem(path))[:64].lstrip("_.-") for path in files]
    distinct = {name.lower() for name in names} - {"", AUTHORITY, COORDINATOR}
    return names if len(distinct) == len(files) else _numbered(len(files))


def _numbered(count: int) -> list[str]:
    return [f"site{number}" for number in range(1, count + 1)]


def divide(
    table: Table, test: Table | None, job: Job, count: int, scheme: str
) -> dict[str, SiteTables]:
    label = label_column(Schema(table), job)
    labels = np.zeros(len(table), int) if label is None else column_texts(table, label).codes
    parts = zip(_numbered(count), partition(labels, count, scheme, job.seed), strict=True)
    return {
        name: (
            replace(table.take(rows), source=f"{table.source}, {name}"),
            None if test is None else test.take(slice(place, None, count)),
        )
        for place, (name, rows) in enumerate(parts)
    }
