"""Which columns a job uses: each site makes an offer, and the offers are merged."""

import difflib
from collections.abc import Mapping
from typing import Literal

import numpy as np

from dksvd.data.table import Table, Texts, find_place, name_key, positions, value_key
from dksvd.errors import DksvdError, Refusal
from dksvd.job import Job
from dksvd.limits import MOST_CATEGORIES, MOST_CLASSES, MOST_FEATURES
from dksvd.records import Record

FEW_VALUES = 20
"""A column with more distinct values than this at a site may hold names of people."""

ColumnKind = Literal["number", "text", "identifier", "empty"]


class Offer(Record):
    """All that a site says about its file: no value and no count."""

    label: str | None
    columns: dict[str, ColumnKind]
    ignored: tuple[str, ...] = ()  # the names in --ignore that match a column here
    image_shape: tuple[int, int, int] | None = None
    numbered: int = 0


class Columns(Record):
    label: str | None  # None: dictionary learning without labels
    numbers: tuple[str, ...]
    texts: tuple[str, ...] = ()
    identifiers: tuple[str, ...] = ()  # left out
    image_shape: tuple[int, int, int] | None = None
    numbered: int = 0  # how many columns the files had, if they had no names

    def require_offered(self, offer: Offer) -> None:
        """A site does not take the coordinator's word that a column is fit to use."""
        kinds = {name_key(name): kind for name, kind in offer.columns.items()}
        for kind, names in ("number", self.numbers), ("text", self.texts):
            if any(kinds.get(name_key(name)) not in (kind, "empty") for name in names):
                raise Refusal("the plan uses a column that this site did not offer")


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


def label_column(table: Table, job: Job) -> str | None:
    own = table.label if table.label in table.texts else None
    if job.label is not None:
        return (
            own
            if own and not find_column(table, job.label)
            else need_column(table, job.label, "--label")
        )
    if own is None and job.method != "ksvd":
        if table.label:
            raise Refusal("the data has no labels y; only --method ksvd learns without them")
        raise Refusal("name the class column with --label, by its name or position (-1 is last)")
    return own


def usable_rows(table: Table, job: Job) -> int:
    """Rows that have a label, and one of the job's classes if it lists them."""
    if (label := label_column(table, job)) is None:
        return len(table)
    labels, listed = (
        renamed(column_texts(table, label), job.label_map),
        {*map(value_key, job.classes)},
    )
    wanted = [not listed or value_key(value) in listed for value in labels.values]
    return int(np.array([*wanted, False])[labels.codes].sum())


def make_offer(table: Table, job: Job, test_table: Table | None = None) -> Offer:
    label = label_column(table, job)
    if label is not None:
        _require_classes(column_texts(table, label), label, job)
    unused = {label, table.label, *(find_column(table, name) for name in job.ignore)}
    if job.group is not None:
        unused.add(need_column(table, job.group, "--group"))
    categorical = {need_column(table, name, "--categorical") for name in job.categorical}

    empty = {
        table.number_names[place]
        for place in np.flatnonzero(np.isnan(table.numbers[:1]).any(axis=0))
        if np.isnan(table.numbers[:, place]).all()
    }
    columns: dict[str, ColumnKind] = {}
    for name in column_names(table):
        if name in unused:
            continue
        if name in table.faults and name not in categorical:
            raise Refusal(
                f"column {name!r} mixes numbers and text: correct it, declare the text with "
                "--missing, or use --ignore or --categorical"
            ) from DksvdError(table.faults[name])
        if name in empty:
            columns[name] = "empty"
        elif name in table.texts or name in categorical:
            distinct, rows = _variety(column_texts(table, name))
            most = FEW_VALUES if job.epsilon else _most_categories(rows)
            columns[name] = "identifier" if len(distinct) > most else "text"
        else:
            columns[name] = "number"
    ignored = tuple(name for name in job.ignore if find_column(table, name))
    offer = Offer(
        label=label,
        columns=columns,
        ignored=ignored,
        image_shape=table.image_shape,
        numbered=numbered_columns(table),
    )
    if test_table is not None:
        _require_like(offer, test_table)
    return offer


def _require_like(offer: Offer, test_table: Table) -> None:
    """Or a wrong test file would show only at the last step."""
    if (offer.numbered, offer.image_shape) != (
        numbered_columns(test_table),
        test_table.image_shape,
    ):
        raise Refusal("the test rows do not have the same columns or shape as the training rows")
    own = {name_key(name): name for name in column_names(test_table)}
    for name, kind in [*offer.columns.items(), *([(offer.label, "text")] if offer.label else [])]:
        if (found := own.get(name_key(name))) is None and kind != "identifier":
            raise Refusal(f"the test file has no column {name!r}")
        if kind == "number" and found in test_table.texts:
            cause = DksvdError(test_table.faults[found]) if found in test_table.faults else None
            raise Refusal(f"column {name!r} of the test file holds text, not numbers") from cause


def renamed(texts: Texts, label_map: Mapping[str, str]) -> Texts:
    new = {value_key(old): name for old, name in label_map.items()}
    if not new:
        return texts
    return Texts(texts.codes, tuple(new.get(value_key(value), value) for value in texts.values))


def _require_classes(labels: Texts, column: str, job: Job) -> None:
    written, rows = _variety(labels)
    distinct = _variety(renamed(labels, job.label_map))[0] if job.label_map else written
    nearly_unique, merged = max(FEW_VALUES, 0.9 * rows), len(distinct) < len(written)
    if job.protected and merged and len(written) > nearly_unique:
        # Mapping record numbers to classes would let a job pick out people.
        raise Refusal(f"the label column {column!r} looks like record numbers: name another")
    most = min(MOST_CLASSES, nearly_unique)
    if job.classes:
        # Or listing a person's name as a class would count that person's rows.
        distinct -= set(map(value_key, job.classes))
        most = FEW_VALUES if job.protected else most
    if len(distinct) > most:
        raise Refusal(
            f"the label column {column!r} has too many distinct values to be classes: name "
            f"another with --label, or list all its classes (up to {MOST_CLASSES:,}) with --classes"
        )


def _most_categories(rows: int) -> float:
    return min(MOST_CATEGORIES, max(FEW_VALUES, rows / 2))


def _variety(texts: Texts) -> tuple[set[str], int]:
    """Distinct values, up to well past any limit, and the rows that have one."""
    counts = np.bincount(texts.codes[texts.codes >= 0])
    held = np.flatnonzero(counts)[: 100 * MOST_CLASSES]
    return {value_key(texts.values[code]) for code in held}, int(counts.sum())


def agree(offers: Mapping[str, Offer], job: Job) -> Columns:
    """Merge the sites' offers, keeping the first site's order and spelling."""
    (first_site, first), *others = offers.items()
    for site, offer in others:
        if offer.image_shape != first.image_shape:
            raise DksvdError(
                f"{site} has {_shape(offer)} but {first_site} has {_shape(first)}: "
                "give all sites images of one size"
            )
        if name_key(offer.label or "") != name_key(first.label or ""):
            raise DksvdError(
                f"the label is column {offer.label!r} at {site} but {first.label!r} at "
                f"{first_site}: give it one name, or the files the same number of columns"
            )
    # With a mistyped name, the job would train on a column that was meant to stay out.
    for name in job.ignore:
        if not any(name in offer.ignored for offer in offers.values()):
            raise DksvdError(f"no site has a column {name!r}, which --ignore names")

    spelling: dict[str, str] = {}
    kinds: dict[str, dict[str, ColumnKind]] = {}
    for site, offer in offers.items():
        for name, kind in offer.columns.items():
            kinds.setdefault(spelling.setdefault(name_key(name), name), {})[site] = kind
    chosen: dict[ColumnKind, list[str]] = {"number": [], "text": [], "identifier": [], "empty": []}
    for name, at in kinds.items():
        chosen[_merged_kind(name, at, offers)].append(name)

    if not 1 <= (count := len(chosen["number"]) + len(chosen["text"])) <= MOST_FEATURES:
        raise DksvdError(f"there are {count:,} usable columns; the limit is 1 to {MOST_FEATURES:,}")
    whole_images = first.image_shape and np.prod(first.image_shape) == len(chosen["number"])
    return Columns(
        label=first.label,
        numbers=tuple(chosen["number"]),
        texts=tuple(chosen["text"]),
        identifiers=tuple(chosen["identifier"]),
        image_shape=first.image_shape if whole_images else None,
        numbered=first.numbered,
    )


def _merged_kind(name: str, at: dict[str, ColumnKind], offers: Mapping[str, Offer]) -> ColumnKind:
    holder = {kind: site for site, kind in at.items()}
    if "identifier" in holder and "number" not in holder:
        return "identifier"
    if lacking := [site for site in offers if site not in at]:
        alike = difflib.get_close_matches(name, offers[lacking[0]].columns, 1, 0.8)
        hint = f" (it has {alike[0]!r})" if alike and not name.isdecimal() else ""
        raise DksvdError(
            f"column {name!r} is at {next(iter(at))} but not at {', '.join(lacking)}{hint}: "
            "add or rename it there, or leave it out with --ignore"
        )
    if "number" in holder and (worded := holder.get("text") or holder.get("identifier")):
        raise DksvdError(
            f"column {name!r} holds numbers at {holder['number']} but text at {worded}: "
            "write it one way, or use --categorical or --ignore"
        )
    return "number" if "number" in holder else "text" if "text" in holder else "empty"


def _shape(offer: Offer) -> str:
    return "×".join(map(str, offer.image_shape)) + " images" if offer.image_shape else "flat rows"
