"""How an owner says to read a file."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field, field_validator

from dksvd.data.table import find_place
from dksvd.errors import DksvdError


class Reading(BaseModel, frozen=True, extra="forbid"):
    """What is left unset is worked out from the file."""

    header: bool | None = Field(default=None, description="Whether a row names the columns.")
    separator: str | None = Field(
        default=None, description="The character between cells, or 'tab' or 'space'."
    )
    decimal: Literal[".", ","] | None = Field(default=None, description="The decimal mark.")
    sheet: str | None = Field(default=None, description="The workbook's sheet to read, by name.")
    missing: tuple[str, ...] = Field(
        default=(), description="A further code for missing values: CODE, or COLUMN=CODE."
    )

    @field_validator("separator")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        if given is None:
            return None
        separator = {"tab": "\t", r"\t": "\t", "space": " "}.get(given, given)
        if len(separator) != 1 or separator in '"\r\n\0':
            raise ValueError("give one character other than a quote, or 'tab' or 'space'")
        return separator

    def missing_codes(self, names: Sequence[str], source: str) -> list[list[str]]:
        """The owner's codes for each column."""
        codes: list[list[str]] = [[] for _ in names]
        for entry in self.missing:
            column, _, code = entry.rpartition("=")
            for place in [place_of(column, names, source)] if column else range(len(names)):
                codes[place].append(code)
        return codes


def place_of(column: str, names: Sequence[str], source: str) -> int:
    if (place := find_place(names, column)) is not None:
        return place
    named = [name for name in names if name]
    shown = ", ".join(map(repr, named[:20])) + ", …" * (len(named) > 20)
    raise DksvdError(f"{source} has no column {column!r}. Its columns are {shown}.")
