"""What --out may name. A command checks this before its work, not after it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dksvd.base.errors import DksvdError
from dksvd.files.locations import Location

_START_BYTES = 2**20
_FORMATS = re.compile(
    r"\.(csv|tsv|html?|pdf|docx?|md|png|xls[xm]?|ods|parquet|pq|json|npz|gz|zip)", re.IGNORECASE
)


class Kind(NamedTuple):
    name: str
    start: bytes  # a pattern for how such a file begins, in this release and the earlier ones


MODEL = Kind("a model", rb'.{8}\{".*"header":\{"dtype":"U8"')
PREDICTIONS = Kind("a file of predictions", rb"([^\n]*,)?prediction,[^\n]*probability_")
REPORT = Kind("a report", rb"<!doctype html>.*>cloud-dksvd model report<")
COHORT = Kind(
    "a cohort table",
    rb"<!doctype html>.*>cloud-dksvd cohort table<"
    rb"|column,statistic,value,"
    rb'|\{\n "label": [^\n]*\n "rows": \d+,\n "classes"',
)
RESULTS = Kind("a file of the paper's results", rb'\{\n "setting": .*"distances"')


def require_writable(out: Path, kind: Kind, inputs: Iterable[Location] = ()) -> None:
    """Only an empty file, or one of the same kind, may be replaced.

    A slip such as `--out *.csv` would otherwise destroy a site's data.
    """
    folder = out.resolve().parent
    if out.exists() and not out.is_file():
        raise DksvdError(f"--out {out} is not a file: give a file's name")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise DksvdError(f"--out {out}: there is no folder {folder} to write in")
    paths = (Path(str(given).removeprefix("sqlite:///")) for given in inputs)
    for path in filter(os.path.exists, paths):
        if out.exists() and out.samefile(path):
            raise DksvdError(f"--out {out} is also an input, which it would replace")
        if out.resolve().is_relative_to(path.resolve()):
            raise DksvdError(f"--out {out} is inside {path}, all of whose files are read as data")
    if out.exists():
        with out.open("rb") as file:
            start = file.read(_START_BYTES)
        if start and not re.match(kind.start, start, re.DOTALL):
            raise DksvdError(
                f"--out would replace {out}, which is not {kind.name}: "
                "give another name, or delete that file first"
            )


def require_format(out: Path, *suffixes: str) -> None:
    """Any name will do, unless it promises another format than the one that is written."""
    if _FORMATS.fullmatch(out.suffix) and out.suffix.lower() not in suffixes:
        written = suffixes[0].removeprefix(".").upper()
        raise DksvdError(f"--out {out}: only {written} is written, so end it in {suffixes[0]}")
