"""Agreeing on the names of classes and categories, without showing rare ones or who holds which.

First the sites add up how many rows hold each name, in a hashed table with noise. Then each writes
the names that proved common into a second table, which is summed and read back.
"""

import hashlib
import math
import secrets
from collections import Counter
from collections.abc import Iterable
from statistics import NormalDist

import numpy as np

from dksvd.data.columns import FEW_VALUES, column_texts, label_column, need_column, renamed
from dksvd.data.encoding import Encoding
from dksvd.data.table import Texts, is_number, value_key
from dksvd.errors import Refusal
from dksvd.limits import MOST_CLASSES, MOST_FEATURES, MOST_NAME_BYTES
from dksvd.privacy.releases import LEAST_ROWS, Kind, Release, Sum
from dksvd.training.site import Site
from dksvd.training.stage import Stage, Summing
from dksvd.training.state import State

_TABLES = 4
_WORDS = 2 + MOST_NAME_BYTES // 4  # a one, the column, and the name at four bytes a word
_OWN_CATEGORIES, _MANY_VISITS = 5, 30
_LABEL = 0  # the label is column 0; text columns follow

Name = tuple[int, str]  # column and spelling


def agree_on_names(site: Site, state: State) -> Summing[State]:
    job, table, agreed = site.job, site.table, state.encoding.columns
    columns = {
        number: column_texts(table, need_column(table, name, "the job"))
        for number, name in enumerate(agreed.texts, 1)
    }
    label = label_column(table, job)
    if label is not None and not job.classes:
        columns[_LABEL] = renamed(column_texts(table, label), job.label_map)
    names = (yield from _common_names(site, columns)) if columns else []

    classes = _distinct(job.classes) or _ordered(name for at, name in names if at == _LABEL)
    if label is not None and not 2 <= len(classes) <= MOST_CLASSES:
        raise Refusal(
            f"found {len(classes)} class(es) with enough rows in the label column, but 2 to "
            f"{MOST_CLASSES:,} are needed: check --label, or list the classes with --classes"
        )
    categories = [_ordered(name for at, name in names if at == n) for n in columns if n != _LABEL]
    encoding = Encoding(
        columns=agreed, categories=tuple(categories), classes=classes, label_map=job.label_map
    )
    if not 1 <= encoding.width <= MOST_FEATURES:
        raise Refusal(
            f"the columns make {encoding.width:,} features; the limit is 1 to {MOST_FEATURES:,}"
        )
    unused = [name for name, kept in zip(agreed.texts, categories, strict=True) if not kept]
    notes = [
        f"Column {name!r} is left out: its values are too varied to be categories."
        for name in (*agreed.identifiers, *unused)
    ]
    return state.but(encoding=encoding).noting(*notes)


STAGE = Stage("names", agree_on_names, sums=2)


def _common_names(site: Site, columns: dict[int, Texts]) -> Summing[list[Name]]:
    job, width = site.job, 2048 * (len(columns) + 7)
    held = {column: _tally(texts) for column, texts in columns.items()}
    if job.epsilon and len(held.get(_LABEL, ())) > FEW_VALUES:
        raise Refusal(f"with --epsilon, list more than {FEW_VALUES} classes with --classes")
    counts = np.zeros(_TABLES * width)
    for column, tally in held.items():
        for spelling, rows in tally.items():
            counts[_cells((column, value_key(spelling)), width)] += rows
    bound = len(columns) * math.sqrt(_TABLES)  # even if all of a row's names share their cells
    total = yield Release(Kind.NAME_COUNTS, counts, bound, blur=1.2)
    least = _threshold(site, total, len(columns))

    common = []
    for column, tally in held.items():
        totals = {
            spelling: total.values[_cells((column, value_key(spelling)), width)].min()
            for spelling in tally
        }
        needed = least if job.protected or column != _LABEL else 0.5
        # With --epsilon the threshold is far above one person's rows, and must be the only test.
        personal = job.protected and not job.epsilon and site.sites > 1
        held_back = _like_people(column, tally, totals) if personal else set()
        for spelling, count in totals.items():
            if count >= needed and spelling not in held_back:
                # How one row spells a name would tell on that row.
                common.append((column, value_key(spelling) if job.epsilon else spelling))
    expected = int((total.values[:width] >= (least if job.protected else 0.5)).sum())
    written = yield Release(Kind.NAMES, _write(common, 2 * expected + 64), 0, blur=0, share=0)
    return _read(written.values.copy())


def _like_people(column: int, own: dict[str, int], totals: dict[str, float]) -> set[str]:
    """Many values that no other site shares may be patients, however many rows each has."""
    only_here = {name for name, rows in own.items() if totals[name] - rows < LEAST_ROWS - 0.5}
    if len(own) > FEW_VALUES:
        return only_here
    if len(only_here) <= max(_OWN_CATEGORIES, len(own) / 2):
        return set()
    numbered = column == _LABEL and all(is_number(value_key(name)) for name in own)
    return set() if numbered else {name for name in only_here if own[name] < _MANY_VISITS}


def _threshold(site: Site, total: Sum, columns: int) -> float:
    """With --epsilon, a name that one row holds gets through with chance under δ/2.

    It must land, in every table, on a cell that noise or common names have filled to within a row
    of the threshold. So few cells may be that full.
    """
    if not site.job.epsilon:
        return LEAST_ROWS - 0.5
    chance = (site.job.delta / 2 / columns) ** (1 / _TABLES)
    least = LEAST_ROWS + total.noise * NormalDist().inv_cdf(1 - chance / 4)
    if (total.values >= least - 1).mean() > chance:
        raise Refusal("there are too many categories for this --delta: --ignore some text columns")
    return least


def _tally(texts: Texts) -> dict[str, int]:
    """Rows for each value, under the spelling that most of them use."""
    counts = np.bincount(texts.codes[texts.codes >= 0])
    spellings: dict[str, str] = {}
    tally: Counter[str] = Counter()
    for code in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:
        value = " ".join(texts.values[code].replace("\0", " ").split())
        if len(max(value, value_key(value), key=len).encode()) <= MOST_NAME_BYTES:
            tally[spellings.setdefault(value_key(value), value)] += int(counts[code])
    return tally


def _cells(name: Name, width: int) -> np.ndarray:
    """One cell in each of the tables, which lie end to end."""
    hashed = hashlib.blake2b(f"{name[0]} {name[1]}".encode(), digest_size=4 * _TABLES).digest()
    return np.frombuffer(hashed, "<u4") % width + np.arange(_TABLES) * width


def _words(name: Name) -> np.ndarray:
    text = np.frombuffer(name[1].encode().ljust(MOST_NAME_BYTES, b"\0"), "<u4")
    return np.array([1, name[0], *text], np.uint64)


def _write(names: list[Name], width: int) -> np.ndarray:
    """Each name times a secret factor, so the sum does not show how many sites wrote it."""
    table = np.zeros((_TABLES * width, _WORDS), np.uint64)
    for name in names:
        table[_cells(name, width)] += _words(name) * np.uint64(secrets.randbits(64))
    return table


def _read(table: np.ndarray) -> list[Name]:
    """Find a cell that holds one name alone, take that name out of its cells, and repeat."""
    names: list[Name] = []
    width, found = len(table) // _TABLES, -1
    while found < len(names):
        found = len(names)
        for cell in np.flatnonzero(table[:, 0]):
            if (name := _sole_name(table[cell])) and cell in _cells(name, width):
                table[_cells(name, width)] -= table[cell].copy()
                names.append(name)
    if table.any():
        raise Refusal("the sites spell their classes and categories in too many ways to merge")
    return names


def _sole_name(cell: np.ndarray) -> Name | None:
    """A cell is factor × words, modulo 2⁶⁴. Words have 32 bits, so an even factor does no harm."""
    factor = int(cell[0])
    if factor % 2**32 == 0:
        return None
    twos = (factor & -factor).bit_length() - 1
    words = ((cell >> np.uint64(twos)) * np.uint64(pow(factor >> twos, -1, 2**64))).astype("<u4")
    if not np.array_equal(words.astype(np.uint64) * cell[0], cell):
        return None
    return int(words[1]), words[2:].tobytes().rstrip(b"\0").decode(errors="replace")


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(value_key(name), name.strip())
    return tuple(first.values())


def _ordered(names: Iterable[str]) -> tuple[str, ...]:
    """One spelling of each, in an order that no site's file decides: 2 before 10."""

    def order(name: str) -> tuple[bool, float, str, bool, str]:
        key = value_key(name)
        number = is_number(key)
        return not number, float(key) if number else 0, key, name.isupper(), name

    return _distinct(sorted(names, key=order))
