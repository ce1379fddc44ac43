"""Versioned records in files: safetensors for the arrays, with JSON and a checksum beside them."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from dksvd.errors import DksvdError
from dksvd.records import Record, explain


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """A temporary file that becomes path, whole and on disk, or else leaves path as it was."""
    path = Path(path).resolve()
    temporary = path.with_name(f".{path.name[:64]}.{secrets.token_hex(4)}.part")
    try:
        temporary.touch(mode, exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make a new name in a folder outlast a power cut."""
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def write_atomically(path: Path, content: bytes | str, mode: int = 0o666) -> None:
    with replacing(path, mode) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def digest(record: Record) -> str:
    """SHA-256 of a record's fields and arrays."""
    arrays: dict[str, np.ndarray] = {}
    return _checksum(record.model_dump_json(context=arrays), arrays)


def _checksum(fields: str, arrays: dict[str, np.ndarray]) -> str:
    total = hashlib.sha256(fields.encode())
    for name, array in sorted(arrays.items()):
        total.update(f"{name}{array.dtype}{array.shape}".encode())
        total.update(array.data)
    return total.hexdigest()


class _Header(BaseModel):
    format: str
    version: int
    sha256: str


class Stored(Record):
    """A record with a file format of its own."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    def to_bytes(self) -> bytes:
        arrays: dict[str, np.ndarray] = {}
        fields = self.model_dump_json(context=arrays)
        header = _Header(format=self.FORMAT, version=self.VERSION, sha256=_checksum(fields, arrays))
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
        if header.version != cls.VERSION:
            raise DksvdError(
                f"{source} has format version {header.version} and this release reads version "
                f"{cls.VERSION}: upgrade cloud-dksvd"
            )
        if header.sha256 != _checksum(fields, arrays):
            raise DksvdError(f"{source} is damaged: its checksum does not match")
        try:
            return cls.model_validate_json(fields, context=arrays)
        except ValidationError as error:
            raise DksvdError(f"{source} is damaged: {explain(error)}") from None

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), self.to_bytes())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls.from_bytes(Path(path).read_bytes(), str(path))
