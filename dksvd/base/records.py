"""Plain, frozen, validated data: what state, checkpoints and models are made of."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    ValidationError,
    ValidationInfo,
)


def _fetch_array(value: object, info: ValidationInfo) -> np.ndarray:
    array = info.context.get(value) if info.context and isinstance(value, str) else value
    if not isinstance(array, np.ndarray):
        raise ValueError("an array is missing")
    return array


def _park_array(array: np.ndarray, info: SerializationInfo) -> str:
    assert isinstance(info.context, dict)
    name = f"array{len(info.context):03}"
    info.context[name] = np.ascontiguousarray(array)
    return name


Array = Annotated[
    np.ndarray, PlainValidator(_fetch_array), PlainSerializer(_park_array, when_used="json")
]
"""In JSON an array is a name; its values travel beside it, in the context's dictionary."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def replace(self, **changes: Any) -> Self:
        changed = self.model_copy(update=changes)
        for cached in changed.__dict__.keys() - type(self).model_fields.keys():
            del changed.__dict__[cached]  # it was worked out from the old fields
        return changed


def explain(error: ValidationError) -> str:
    """The first fault, on one line."""
    fault = error.errors()[0]
    place = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
    cause = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        cause = "there is no such setting"
    return f"{place}: {cause}" if place else cause
