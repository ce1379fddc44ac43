"""One encoder's features on disk, by the hash of the text or image file that each came from."""

import hashlib
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from dksvd.base.errors import DksvdError

VERSION = 1
"""Part of each file's name. Raise it whenever the same input would get other features."""

_LOCK_SECONDS = 60  # Several processes may share a cache, and each writes only for a moment.
_SETTLED_SECONDS = 3  # A file that is newer could change again within one tick of its clock.


def default_folder() -> Path:
    """Every command asks for it, so it must not fail for a user who has no home."""
    usual = os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or usual, "dksvd")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(folder, error.strerror) from None


class FeatureCache:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        # A write-ahead log commits without waiting for the disk, and still survives a power cut.
        database.executescript(
            "PRAGMA page_size = 16384; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB NOT NULL);"
            "CREATE TABLE IF NOT EXISTS files (stamp BLOB PRIMARY KEY, key BLOB NOT NULL);"
        )

    def __contains__(self, key: bytes) -> bool:
        return bool(
            self._database.execute("SELECT 1 FROM features WHERE key = ?", [key]).fetchone()
        )

    def __getitem__(self, key: bytes) -> np.ndarray:
        found = self._database.execute("SELECT value FROM features WHERE key = ?", [key])
        return np.frombuffer(found.fetchone()[0], "<f4")

    def store(self, keys: Sequence[bytes], features: np.ndarray) -> None:
        """Each call is committed, so an interruption loses only the batch in hand."""
        rows = zip(keys, (row.tobytes() for row in features.astype("<f4")), strict=True)
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)

    def known_file(self, path: Path, status: os.stat_result) -> bytes | None:
        """The hash of a file that has not changed since it was last read."""
        found = self._database.execute(
            "SELECT key FROM files WHERE stamp = ?", [_stamp(path, status)]
        )
        return next((key for (key,) in found.fetchall()), None)

    def note_file(self, path: Path, status: os.stat_result, key: bytes) -> None:
        if time.time() > status.st_ctime + _SETTLED_SECONDS:
            with self._database:
                self._database.execute(
                    "REPLACE INTO files VALUES (?, ?)", [_stamp(path, status), key]
                )


def _stamp(path: Path, status: os.stat_result) -> bytes:
    """It is hashed, so that the cache holds no file's name."""
    parts = path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(ascii(parts).encode()).digest()


@contextmanager
def open_cache(folder: Path | None, encoder: str) -> Iterator[FeatureCache]:
    """Without a folder, nothing outlasts the block."""
    path = folder / f"{encoder}.v{VERSION}.sqlite" if folder else ""
    try:
        if isinstance(path, Path) and not path.exists():
            path.touch(0o600)  # SQLite gives its side files the same mode.
    except OSError as error:
        raise _unusable(path, error.strerror) from None
    try:
        with closing(sqlite3.connect(path, _LOCK_SECONDS)) as database:
            yield FeatureCache(database)
    except sqlite3.Error as error:
        raise _unusable(path or "a temporary file", error) from None


def _unusable(path: Path | str, cause: object) -> DksvdError:
    return DksvdError(
        f"Cannot keep features in {path}: {cause}. It is safe to delete, "
        "and --cache chooses another folder."
    )
