"""TOML files that people edit, read into validated records."""

import json
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from dksvd.errors import DksvdError
from dksvd.records import Record, explain

RecordT = TypeVar("RecordT", bound=Record)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DksvdError(f"{path} is not TOML in UTF-8: {error}") from None


def read_settings(path: Path, kind: type[RecordT]) -> RecordT:
    try:
        return kind.model_validate(read_toml(path))
    except ValidationError as error:
        raise DksvdError(f"{path}: {explain(error)}") from None


def toml_lines(record: Record) -> str:
    """A flat record's fields. JSON's strings, numbers and lists are TOML's too."""
    fields = record.model_dump(exclude_none=True)
    return "".join(f"{name} = {json.dumps(value)}\n" for name, value in fields.items())
