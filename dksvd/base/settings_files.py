"""TOML files that people edit, read into validated records."""

import tomllib
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from pydantic import ValidationError

from dksvd.base.errors import DksvdError
from dksvd.base.records import Record, explain
from dksvd.base.storage import read_bytes

RecordT = TypeVar("RecordT", bound=Record)


def read_toml(path: Path) -> dict[str, Any]:
    return _parsed(path, read_bytes(path))


def read_settings(path: Path, kind: type[RecordT]) -> RecordT:
    return _validated(path, read_bytes(path), kind)


def _parsed(path: Path, content: bytes) -> dict[str, Any]:
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DksvdError(f"{path} is not TOML in UTF-8: {error}") from None


@lru_cache(maxsize=8)
def _validated(path: Path, content: bytes, kind: type[Record]) -> Any:
    """A daemon reads its roster at every call, and parsing a long one is slow."""
    try:
        return kind.model_validate(_parsed(path, content))
    except ValidationError as error:
        raise DksvdError(f"{path}: {explain(error)}") from None


def to_toml(record: Record) -> str:
    """TOML has no null, so fields that are None are left out."""
    return tomli_w.dumps(record.model_dump(exclude_none=True))
