"""How an owner says to read a file."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field, field_validator

from dksvd.base.errors import DksvdError
from dksvd.data.table import find_place


class Reading(BaseModel, frozen=True, extra="forbid"):
    """What is left unset is worked out from the file."""

    header: bool | None = Field(default=None, description="Whether a row names the columns.")
    separator: str | None = Field(
        default=None, description="The character between cells, or 'tab' or 'space'."
    )
    decimal: Literal[".", ","] | None = Field(default=None, description="The decimal mark.")
    encoding: str | None = Field(
        default=None, description="A text file's encoding, such as cp1252, if it is not UTF-8."
    )
    dates: Literal["day-first", "month-first"] | None = Field(
        default=None, description="How to read a date such as 01/02/2024: day-first or month-first."
    )
    query: str | None = Field(
        default=None, description="SQL that chooses the rows and columns. A file is the table data."
    )
    sheet: str | None = Field(default=None, description="The workbook's sheet to read, by name.")
    missing: tuple[str, ...] = Field(
        default=(), description="A further code for missing values: CODE, or COLUMN=CODE."
    )
    not_missing: tuple[str, ...] = Field(
        default=(), description="A word such as NA that is a real value: WORD, or COLUMN=WORD."
    )

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, given: str | None) -> str | None:
        try:
            "a".encode(given or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError(f"there is no text encoding {given!r}") from None
        return given

    @field_validator("separator")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        if given is None:
            return None
        separator = {"tab": "\t", r"\t": "\t", "space": " "}.get(given, given)
        if len(separator) != 1 or separator in '"\r\n\0':
            raise ValueError("give one character other than a quote, or 'tab' or 'space'")
        return separator


def codes_by_column(
    entries: Sequence[str], names: Sequence[str], source: str
) -> list[tuple[str, ...]]:
    """From entries of the form CODE or COLUMN=CODE."""
    codes: list[tuple[str, ...]] = [()] * len(names)
    for entry in entries:
        column, _, code = entry.rpartition("=")
        for place in [place_of(column, names, source)] if column else range(len(names)):
            codes[place] += (code,)
    return codes


def place_of(column: str, names: Sequence[str], source: str) -> int:
    if (place := find_place(names, column)) is not None:
        return place
    named = [name for name in names if name]
    shown = ", ".join(map(repr, named[:20])) + ", …" * (len(named) > 20)
    raise DksvdError(f"{source} has no column {column!r}. Its columns are {shown}.")
