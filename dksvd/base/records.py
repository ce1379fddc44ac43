"""Plain, frozen, validated data: what states, checkpoints and models are made of."""

import hashlib
import json
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

Arrays = dict[str, np.ndarray]


def _fetch_array(value: object, info: ValidationInfo) -> np.ndarray:
    array = info.context.get(value) if info.context and isinstance(value, str) else value
    if not isinstance(array, np.ndarray):
        raise ValueError("an array is missing")
    return array


Array = Annotated[np.ndarray, PlainValidator(_fetch_array)]
"""In a file an array is a name. Its values are looked up in the context of the validation."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed, validated like a new record."""
        return type(self)(**_fields(self) | changes)


_TAGS: dict[str, type["Tagged"]] = {}


class Tagged(Record):
    """A record that is stored with its class's name, so that a field can hold any subclass.

    The name is part of the file format. Renaming such a class takes a migration.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _TAGS[cls.__name__] = cls

    @model_validator(mode="wrap")
    @classmethod
    def _as_its_own_class(cls, data: Any, validate: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict) or "type" not in data:
            return validate(data)
        fields = dict(data)
        tag = str(fields.pop("type"))
        if tag not in _TAGS or not issubclass(_TAGS[tag], cls):
            raise ValueError(f"{tag!r} is not a kind of {cls.__name__} that this release has")
        return _TAGS[tag].model_validate(fields, context=info.context)


def _fields(record: Record) -> dict[str, Any]:
    return {name: getattr(record, name) for name in type(record).model_fields}


def flatten(record: Record) -> tuple[str, Arrays]:
    """A record as JSON, and its arrays. Each array is named by its path, as in `census.counts`."""
    arrays: Arrays = {}

    def plain(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray):
            arrays[path[1:]] = np.ascontiguousarray(value)
            return path[1:]
        if isinstance(value, Record):
            tag = {"type": type(value).__name__} if isinstance(value, Tagged) else {}
            value = tag | _fields(value)
        if isinstance(value, dict):
            return {key: plain(item, f"{path}.{key}") for key, item in value.items()}
        if isinstance(value, tuple) and value and not isinstance(value[0], str | float | int):
            return [plain(item, f"{path}.{place}") for place, item in enumerate(value)]
        return value

    return json.dumps(plain(record, ""), separators=(",", ":")), arrays


def checksum(fields: str, arrays: Arrays) -> str:
    total = hashlib.sha256(fields.encode())
    for name, array in sorted(arrays.items()):
        total.update(f"{name}{array.dtype}{array.shape}".encode())
        total.update(array.data)
    return total.hexdigest()


def digest(record: Record) -> str:
    """SHA-256 of a record's fields and arrays."""
    return checksum(*flatten(record))


def require_shapes(*expected: tuple[np.ndarray | None, tuple[int, ...]]) -> None:
    """For a validator. The kernels do not check bounds, so a file must not mislead them."""
    for array, shape in expected:
        if array is not None and (array.shape != shape or not np.isfinite(array).all()):
            raise ValueError("an array has the wrong shape or is not finite")


def explain(error: ValidationError) -> str:
    """The first fault, on one line."""
    fault = error.errors()[0]
    place = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
    cause = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        cause = "there is no such setting"
    return f"{place}: {cause}" if place else cause
