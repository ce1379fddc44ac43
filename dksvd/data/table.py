"""A file or array in memory, before the federation has agreed on anything."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from hashlib import blake2b
from itertools import compress

import numpy as np

from dksvd.data.encoder import Encoder

ARRAY_LABEL = "y"
"""The label column of an .npz file or of arrays. Their features are named "1", "2", …"""

MISSING_WORDS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"})
DATE, DAY_FIRST, MONTH_FIRST = DATE_UNITS = "date", "day-first", "month-first"
"""The units of a column of dates. The last two record how 01/02/2024 was read."""

FLAG = "flag"
"""The unit of a column that says yes or no."""

TRUTH = {"1": 1, "true": 1, "yes": 1, "t": 1, "y": 1, "0": 0, "false": 0, "no": 0, "f": 0, "n": 0}


def name_key(name: str) -> str:
    """What two spellings of one column name share: case and spacing do not count."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_place(names: Sequence[str], wanted: str, by_position: bool = True) -> int | None:
    """Where a column is, by name or else by position among the named ones: 1 is first, -1 last."""
    key, places = name_key(wanted), [place for place, name in enumerate(names) if name]
    if wanted.strip() and wanted.strip() in names:
        return names.index(wanted.strip())
    if alike := [place for place in places if name_key(names[place]) == key]:
        return alike[0] if len(alike) == 1 else None  # RATE names neither Rate nor rate.
    position = int(key) if by_position and key.removeprefix("-").isdecimal() else 0
    return places[position - (position > 0)] if 1 <= abs(position) <= len(places) else None


def counterparts(wanted: Iterable[str], own: Iterable[str]) -> dict[str, str]:
    """Each wanted column's own name. Case counts only where it tells two columns apart."""
    wanted, own = set(wanted), set(own)
    if wanted <= own:
        return {name: name for name in wanted}
    keys = {name: name_key(name) for name in wanted | own}
    asked, held = (Counter(keys[name] for name in names) for names in (wanted, own))
    sole = {keys[name]: name for name in own if asked[keys[name]] == held[keys[name]] == 1}
    found = {name: name if name in own else sole.get(keys[name]) for name in wanted}
    return {name: match for name, match in found.items() if match is not None}


def value_key(value: object) -> str:
    """What two spellings of one class or category share: as name_key, and 1 equals 1.0."""
    text = name_key(str(value))
    try:
        number = Decimal(text)
    except InvalidOperation:
        return text
    if "_" in text or not number.is_finite() or abs(number.adjusted()) > 30:
        return text
    return str(int(number)) if number == int(number) else f"{number.normalize():f}"


def are_flags(values: Collection[str]) -> bool:
    """Whether all say yes or no. A letter counts only beside its opposite: F may be a sex."""
    keys = set(map(value_key, values)) if len(values) <= 4 * len(TRUTH) else set()
    paired = all((yes in keys) == (no in keys) for yes, no in ("tf", "yn"))
    return bool(keys) and keys <= TRUTH.keys() and paired


def is_number(key: str) -> bool:
    """Whether a value_key is that of a number."""
    return key.isascii() and key.removeprefix("-").replace(".", "", 1).isdecimal()


def comparable(unit: str, other: str) -> bool:
    """Plain numbers, whose unit is "", may be money or percentages without their sign."""
    if unit in DATE_UNITS or other in DATE_UNITS:
        return unit in DATE_UNITS and other in DATE_UNITS
    return unit == other or not (unit and other)


def described(unit: str) -> str:
    words = {"": "plain numbers", FLAG: "yes or no", "%": "percentages"}
    return "dates" if unit in DATE_UNITS else words.get(unit, f"amounts in {unit}")


def code_values(codes: Iterable[float]) -> list[float]:
    """The numbers that missing-value codes match: -999.9 is another number once in float32."""
    exact = list(codes)
    return exact + [float(np.float32(code)) for code in exact if code % 1]


def largest_magnitude(numbers: np.ndarray) -> float:
    """Of real numbers, without a copy of them. NaN does not count."""
    top, bottom = (end.reduce(numbers, None, initial=0) for end in (np.fmax, np.fmin))
    return max(float(top), -float(bottom))


@lru_cache(4)
def positions(count: int) -> tuple[str, ...]:
    """The names of columns that have none."""
    return tuple(str(place + 1) for place in range(count))


@dataclass(frozen=True)
class Texts:
    """A column as its distinct values, and each row's place among them; -1 where missing."""

    codes: np.ndarray
    values: tuple[str, ...]

    @staticmethod
    def of(column: np.ndarray) -> "Texts":
        """From an array of numbers, where NaN is missing, or of strings, where "" is."""
        distinct, codes = np.unique(column, return_inverse=True)
        if column.dtype.kind == "f":
            values = tuple(value_key(value) for value in distinct if not np.isnan(value))
            return Texts(np.where(np.isnan(column), -1, codes), values)
        values = tuple(str(value) for value in distinct)
        blank = np.array([not value.strip() for value in values], bool)
        return Texts(np.where(blank[codes], -1, codes), values)

    def take(self, rows: np.ndarray | slice) -> "Texts":
        return Texts(self.codes[rows], self.values)

    def hashes(self, key: Callable[[str], str] = str) -> np.ndarray:
        """64 bits for each value, and then a zero, which the code for missing picks."""
        digests = (blake2b(key(value).encode(), digest_size=8).digest() for value in self.values)
        return np.frombuffer(b"".join(digests) + bytes(8), np.uint64)

    def only(self, kept: Sequence[bool] | np.ndarray) -> "Texts":
        """The column with all other values missing."""
        places = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1).astype(np.int32)
        return Texts(places[self.codes], tuple(compress(self.values, kept)))


class Written(Mapping[str, Texts]):
    """Columns that are worked out when first asked for, since few ever are."""

    def __init__(self, names: Collection[str], find: Callable[[str], Texts]) -> None:
        self._names, self._find = names, lru_cache(4)(find)

    def __getitem__(self, name: str) -> Texts:
        return self._find(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True)
class Table:
    """Rows with named columns. Names are as written; look them up through name_key."""

    source: str  # the file's name, for messages
    numbers: np.ndarray  # (rows, number columns) of any real dtype, NaN where missing
    number_names: tuple[str, ...]
    texts: dict[str, Texts] = field(default_factory=dict)
    image_shape: tuple[int, int, int] | None = None  # height, width, channels
    label: str | None = None  # the label column, where the format fixes it
    order: tuple[str, ...] = ()  # all column names, left to right, for columns given by position
    # Why a column cannot serve as numbers, naming the file, row and value. It is raised only if a
    # job uses the column, and never sent to a peer.
    faults: dict[str, str] = field(default_factory=dict)
    # For number columns that were not plain numbers: one of DATE_UNITS, "%" or a currency.
    units: dict[str, str] = field(default_factory=dict)
    # The stripped cells of each column that the source did not type as numbers, with only the
    # empty ones missing. Here 010 is not 10, and NA is still there.
    written: Mapping[str, Texts] = field(default_factory=dict)
    encoder: Encoder | None = None  # its features are the last number columns, and last in order

    def __len__(self) -> int:
        return len(self.numbers)

    def features_of(self, columns: Collection[str | None]) -> tuple[str, ...]:
        """The encoder's features, if it read one of these columns."""
        return self.encoder.features if self.encoder and self.encoder.column in columns else ()

    def take(self, rows: np.ndarray | slice) -> "Table":
        texts, cells = {name: text.take(rows) for name, text in self.texts.items()}, self.written
        written = Written(cells, lambda name: cells[name].take(rows))
        return replace(self, numbers=self.numbers[rows], texts=texts, written=written)

    def renamed(self, new: dict[str, str]) -> "Table":
        old, encoder = {new.get(name, name): name for name in self.written}, self.encoder
        return replace(
            self,
            number_names=tuple(new.get(name, name) for name in self.number_names),
            texts={new.get(name, name): texts for name, texts in self.texts.items()},
            order=tuple(new.get(name, name) for name in self.order),
            faults={new.get(name, name): fault for name, fault in self.faults.items()},
            units={new.get(name, name): unit for name, unit in self.units.items()},
            written=Written(old, lambda name: self.written[old[name]]),
            encoder=encoder and encoder.replace(column=new.get(encoder.column, encoder.column)),
        )


SiteTables = tuple[Table, Table | None]
"""A site's rows, and its own test rows if it has any."""


def table_from_arrays(x: np.ndarray, y: np.ndarray | None, source: str = "x") -> Table:
    """x is (rows, features), or images as (rows, height, width[, channels]). Not copied."""
    numbers = x.reshape(len(x), math.prod(x.shape[1:]))
    names = positions(numbers.shape[1])
    shape = (x.shape[1], x.shape[2], math.prod(x.shape[3:])) if x.ndim > 2 else None
    texts = {} if y is None else {ARRAY_LABEL: Texts.of(y)}
    return Table(source, numbers, names, texts, shape, ARRAY_LABEL, (*names, *texts))
