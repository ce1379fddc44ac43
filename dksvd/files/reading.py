"""How an owner says to read a file."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from dksvd.base.errors import DksvdError, quoted
from dksvd.base.records import explain
from dksvd.data.encoder import MAX_SIDE, Encoder
from dksvd.data.encoding import Encoding
from dksvd.data.table import find_place, is_number, name_key
from dksvd.encoders.cache import default_folder

_ENCODER_OPTIONS = ("encoder", "text", "image", "image_size", "cache")
EncodingProgress = Callable[[], AbstractContextManager[Callable[[int, int], None]]]
"""It is entered for each column that is encoded, and is told how many of how many are done."""


def _unwatched() -> AbstractContextManager[Callable[[int, int], None]]:
    return nullcontext(lambda done, total: None)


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
    encoder: str | Path | None = Field(
        default=None, description="A pretrained network for text or images: its name or folder."
    )
    text: str | None = Field(default=None, description="The column of text for --encoder to read.")
    image: str | None = Field(default=None, description="The column that holds paths to images.")
    image_size: int | None = Field(
        default=None,
        ge=8,
        le=MAX_SIDE,
        description="Without --encoder, the side to which images are resized (default 32).",
    )
    cache: Path | None = Field(
        default=None, description="The folder in which features of text and images are kept."
    )
    # These two are not options. The first is a model's, whose encoder is then the one to use.
    expected: Encoding | None = Field(default=None, exclude=True)
    progress: EncodingProgress = Field(default=_unwatched, exclude=True)

    @property
    def model_encoder(self) -> Encoder | None:
        return self.expected.columns.encoder if self.expected else None

    def names_encoded(self, cell: str) -> bool:
        """Whether this is the name, and not the position, of the column that is to be encoded."""
        wanted = self.text or self.image or (self.model_encoder and self.model_encoder.column)
        return bool(wanted and not is_number(cell) and name_key(cell) == name_key(wanted))

    @model_validator(mode="after")
    def _encoder_fits(self) -> Self:
        if self.text and self.image:
            raise ValueError("give --text or --image, since one encoder reads one column")
        if self.encoder and self.image_size:
            raise ValueError("an encoder chooses the size of its images, so leave out --image-size")
        if self.expected is None:
            if self.text and not self.encoder:
                raise ValueError("--text needs --encoder")
        elif (trained := self.model_encoder) is None:
            if self.encoder or self.text or self.image:
                raise ValueError("the model was not trained on text or on image files")
        elif self.image if trained.kind == "text" else self.text:
            raise ValueError(f"the model's encoder takes --{trained.kind}")
        return self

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


def make_reading(**options: Any) -> Reading:
    """From a user's options. Features are cached unless those say otherwise."""
    try:
        return Reading(**{"cache": default_folder()} | options)
    except ValidationError as error:
        raise DksvdError(explain(error)) from None


def pop_encoder_options(settings: dict[str, Any]) -> Reading | None:
    """Takes them out of a Python function's keywords, which leaves the job's."""
    own = {name: settings.pop(name) for name in _ENCODER_OPTIONS if name in settings}
    return make_reading(**own) if own else None


def place_of(column: str, names: Sequence[str], source: str) -> int:
    if (place := find_place(names, column)) is not None:
        return place
    shown = quoted([name for name in names if name])
    raise DksvdError(f"{source} has no column {column!r}. Its columns are {shown}.")
