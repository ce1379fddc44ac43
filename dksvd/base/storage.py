"""Versioned records in files: safetensors for the arrays, with JSON and a checksum beside them."""

import errno
import fcntl
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from dksvd.base.errors import DksvdError
from dksvd.base.records import Arrays, Record, checksum, explain, flatten

_PART_FILES = ".*." + 8 * "[0-9a-f]" + ".part"
_accesses: dict[object, tuple[Path, float]] = {}  # those under way, and when each began


class DiskFull(OSError):
    """Names the file that could not be written, which the system's own error does not."""


@contextmanager
def disk_access(path: Path) -> Iterator[None]:
    """Marks a block that only reads or writes path, so that a hang is not taken for computing."""
    key = object()
    _accesses[key] = Path(path).absolute(), time.monotonic()
    try:
        yield
    finally:
        del _accesses[key]


def stalled_file(folder: Path, seconds: float) -> Path | None:
    """A file in the folder that some thread has been waiting on for that long."""
    for path, began in _accesses.copy().values():
        if time.monotonic() > began + seconds and path.is_relative_to(folder.absolute()):
            return path
    return None


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """A temporary file that becomes path, whole and on disk, or else leaves path as it was."""
    path = Path(path).resolve()
    _remove_abandoned_parts(path.parent)
    try:
        with _locked_part(path, mode) as (temporary, handle):
            yield temporary
            os.fsync(handle)
            temporary.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            hint = f"{os.strerror(error.errno)}; free some space on its disk"
            raise DiskFull(error.errno, hint, str(path)) from None
        raise


@contextmanager
def _locked_part(path: Path, mode: int) -> Iterator[tuple[Path, int]]:
    """A new file beside path. Its lock dies with this process, which shows it to be abandoned."""
    while True:
        temporary = path.with_name(f".{path.name[:64]}.{secrets.token_hex(4)}.part")
        try:
            handle = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        try:
            with suppress(OSError):  # on a file system without locks, nobody removes it either
                fcntl.flock(handle, fcntl.LOCK_EX)
            if temporary.exists():  # another writer may have removed it before it was locked
                yield temporary, handle
                return
        finally:
            os.close(handle)
            temporary.unlink(missing_ok=True)


def _remove_abandoned_parts(folder: Path) -> None:
    for part in folder.glob(_PART_FILES):
        with suppress(OSError), part.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            part.unlink()


def sync_folder(folder: Path) -> None:
    """Make a new name in a folder outlast a power cut."""
    with disk_access(folder):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def read_bytes(path: Path) -> bytes:
    with disk_access(path):
        return path.read_bytes()


def write_atomically(path: Path, content: bytes | str, mode: int = 0o666) -> None:
    with disk_access(path), replacing(path, mode) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


class _Header(BaseModel):
    format: str
    version: int
    sha256: str


Migration = Callable[[dict[str, Any], Arrays], dict[str, Any]]
"""From the fields of one version to those of the next. It may add arrays."""


class Stored(Record):
    """A record with a file format of its own."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]
    MIGRATIONS: ClassVar[dict[int, Migration]] = {}  # by the version that each starts from

    def to_bytes(self) -> bytes:
        fields, arrays = flatten(self)
        header = _Header(format=self.FORMAT, version=self.VERSION, sha256=checksum(fields, arrays))
        texts = {"header": header.model_dump_json(), "fields": fields}
        arrays |= {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, content: bytes, source: str) -> Self:
        try:
            arrays = safetensors.numpy.load(content)
            header = _Header.model_validate_json(arrays.pop("header").tobytes())
            fields = arrays.pop("fields").tobytes().decode()
        except (SafetensorError, KeyError, ValueError, TypeError):
            raise DksvdError(f"{source} is not a {cls.FORMAT} file, or is cut short") from None
        if header.format != cls.FORMAT:
            raise DksvdError(f"{source} is a {header.format} file, not a {cls.FORMAT} file")
        if header.version not in (cls.VERSION, *cls.MIGRATIONS):
            fix = "upgrade cloud-dksvd" if header.version > cls.VERSION else "use its own release"
            raise DksvdError(
                f"{source} has format version {header.version} and this release reads version "
                f"{cls.VERSION}: {fix}"
            )
        if header.sha256 != checksum(fields, arrays):
            raise DksvdError(f"{source} is damaged: its checksum does not match")
        try:
            migrated = json.loads(fields)
            for version in range(header.version, cls.VERSION):
                migrated = cls.MIGRATIONS[version](migrated, arrays)
            return cls.model_validate(migrated, context=arrays)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = explain(error) if isinstance(error, ValidationError) else "a part is missing"
            raise DksvdError(f"{source} is damaged: {cause}") from None

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), self.to_bytes())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls.from_bytes(read_bytes(Path(path)), str(path))
