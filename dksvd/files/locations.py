"""Where data may be: a file, a folder or a database URL."""

import os
import re
from pathlib import Path

from dksvd.base.errors import DksvdError

Location = str | Path
"""A URL must stay a str, because Path would drop one of its slashes."""

URL = re.compile(r"([a-z][\w+.:-]+)://", re.IGNORECASE)
UNFINISHED = {
    "_temporary": "is still being written, or its export failed",
    "_delta_log": "is a Delta table, whose files include deleted rows",
    ".hoodie": "is a Hudi table, whose files include deleted rows",
}


def is_url(location: Location) -> bool:
    return isinstance(location, str) and bool(URL.match(location))


def short_name(location: Location) -> str:
    """A file's or database's name. A URL's user, password and options are no part of it."""
    if not is_url(location):
        return Path(location).name
    name = re.fullmatch(r"[^:]+://(?:[^?]*@)?[^?@]*/([^?@/]+)(?:\?[^@]*)?", str(location))
    return name[1] if name else "database"


def parts_of(path: Path) -> list[Path]:
    """A file itself, or a folder's files without markers such as _SUCCESS and .crc files."""
    if not path.is_dir():
        return [path]
    parts = []
    for entry in sorted(path.iterdir()):
        if entry.name in UNFINISHED:
            raise DksvdError(f"{path} {UNFINISHED[entry.name]}. Export it as plain Parquet.")
        if not entry.name.startswith((".", "_")) or ("=" in entry.name and entry.is_dir()):
            parts += parts_of(entry)
    return parts


def stamp(location: Location) -> object:
    """Two stamps are equal only if the data has not changed. Take one before reading.

    A database may change at any time, and so may a file that cannot be examined.
    """
    try:
        if not is_url(location):
            # SQLite keeps recent changes in a second file.
            files = [*parts_of(Path(location)), *filter(Path.exists, [Path(f"{location}-wal")])]
            found = zip(files, map(os.stat, files), strict=True)
            return [(file, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in found]
    except (OSError, DksvdError):
        pass
    return object()
