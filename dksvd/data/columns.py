"""Finding a table's columns, and the columns that a federation has agreed on."""

from collections.abc import Mapping

from dksvd.data.table import Table, Texts, find_place, positions, value_key
from dksvd.errors import Refusal
from dksvd.records import Record


class Columns(Record):
    label: str | None  # None: dictionary learning without labels
    numbers: tuple[str, ...]
    texts: tuple[str, ...] = ()
    identifiers: tuple[str, ...] = ()  # left out
    image_shape: tuple[int, int, int] | None = None
    numbered: int = 0  # how many columns the files had, if they had no names


def numbered_columns(table: Table) -> int:
    """How many columns there are, if they go by position; an array's labels do not count."""
    names = [name for name in column_names(table) if name != table.label]
    return len(names) if tuple(names) == positions(len(names)) else 0


def column_names(table: Table) -> tuple[str, ...]:
    return table.order or (*table.number_names, *table.texts)


def find_column(table: Table, wanted: str, by_position: bool = True) -> str | None:
    """The table's own spelling of a column given by name or, failing that, by position."""
    # Text columns first: a label is among them, and a table may have thousands of numbers.
    for names, counted in (tuple(table.texts), False), (column_names(table), by_position):
        if (place := find_place(names, wanted, counted)) is not None:
            return names[place]
    return None


def need_column(table: Table, wanted: str, option: str) -> str:
    found = find_column(table, wanted)
    if found is None:
        raise Refusal(f"the data has no column {wanted!r}, which {option} names")
    return found


def column_texts(table: Table, name: str) -> Texts:
    if name in table.texts:
        return table.texts[name]
    return Texts.of(table.numbers[:, table.number_names.index(name)])


def renamed(texts: Texts, label_map: Mapping[str, str]) -> Texts:
    new = {value_key(old): name for old, name in label_map.items()}
    if not new:
        return texts
    return Texts(texts.codes, tuple(new.get(value_key(value), value) for value in texts.values))
