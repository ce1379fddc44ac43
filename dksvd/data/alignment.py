"""Giving a model's names to columns that have none."""

from dksvd.base.errors import DksvdError
from dksvd.data.columns import column_names, numbered_columns
from dksvd.data.encoding import UNKNOWN, Encoding
from dksvd.data.table import Table, positions


def align(table: Table, encoding: Encoding) -> Table:
    columns, own = encoding.columns, column_names(table)
    if columns.numbered and "0" in own:  # pandas counts from 0, and we from 1
        table = table.renamed({name: str(int(name) + 1) for name in own if name.isdecimal()})
    count = numbered_columns(table)
    if count in (0, columns.numbered):
        return table
    names = [name for name in positions(columns.numbered) if name != columns.label]
    if table.label and not columns.texts and count != len(names):
        names = list(columns.numbers)  # an array can only be in the model's own order
    elif count == len(names) and _may_hold_the_label(table, encoding):
        raise DksvdError(
            f"{table.source} has one column fewer than the training files, and which is absent is "
            f"unclear: give it all {columns.numbered}, with the label's left as NA"
        )
    if count != len(names):
        needs = f"{len(names)}, without the label" if names else "them named"
        raise DksvdError(f"{table.source} has {count} unnamed columns; the model needs {needs}")
    return table.renamed(dict(zip(positions(count), names, strict=True)))


def _may_hold_the_label(table: Table, encoding: Encoding) -> bool:
    """The absent column may be an ignored one, if classes stand where they then would."""
    columns = encoding.columns
    unused = set(positions(columns.numbered)) - {*columns.numbers, *columns.texts, columns.label}
    label = int(columns.label or 0)
    places = {str(label - (int(name) < label)) for name in unused}
    return any((encoding.labels(table, place) != UNKNOWN).mean() > 0.9 for place in places)
