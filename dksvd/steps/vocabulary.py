"""Agreeing on the names of classes and categories, without showing rare ones or who holds which.

A site that holds a name can take its own share out of the sum of names, and see whether another
site wrote it too. So no site may write a name because of one row. There are two ways to qualify:

- The site's own noisy count of the name passes a threshold, and the name is *selected*.
- The name is spread thinly: the sites that did not select it hold so many rows of it together that
  no one of them can account for them. These rows are summed in a noisy count-min sketch. This way
  is closed under --epsilon.
"""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from dksvd.aggregation.contribution import MIN_SUPPORT, Contribution, Kind, Selected, Selection
from dksvd.base.errors import Refusal
from dksvd.base.limits import MAX_CLASSES, MAX_FEATURES, MAX_NAME_BYTES
from dksvd.data.columns import column_texts, need_column, renamed
from dksvd.data.encoding import Encoding
from dksvd.data.schema import Variety
from dksvd.data.table import Texts, is_number, value_key
from dksvd.engine.offers import label_column
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import State
from dksvd.steps import iblt
from dksvd.steps.iblt import HASHES, Name

_LABEL = 0  # the label is column 0, and the text columns follow
_SELECTED, _THIN = b"selected", b"thin"  # the two kinds of entry in the sketch
_VOTE = 20  # what selecting a name adds to the sketch, well above the noise
_MANY_VISITS = 30  # a value with this many rows is unlikely to be one patient


def agree_on_names(site: Site, state: State) -> Summing[State]:
    job, table, agreed = site.job, site.table, state.encoding.columns
    columns = {n: need_column(table, name, "the job") for n, name in enumerate(agreed.texts, 1)}
    label = label_column(site.schema, job)
    if label is not None and not job.classes:
        columns[_LABEL] = label
    names = (yield from _common_names(site, columns)) if columns else []

    classes = _distinct(job.classes) or _ordered(name for at, name in names if at == _LABEL)
    if label is not None and not 2 <= len(classes) <= MAX_CLASSES:
        raise Refusal(
            f"found {len(classes)} class(es) with enough {site.unit}s in the label column, but 2 "
            f"to {MAX_CLASSES:,} are needed: check --label, or list the classes with --classes"
        )
    categories = [_ordered(name for at, name in names if at == n) for n in columns if n != _LABEL]
    encoding = Encoding(
        columns=agreed, categories=tuple(categories), classes=classes, label_map=job.label_map
    )
    if not 1 <= encoding.width <= MAX_FEATURES:
        raise Refusal(
            f"the columns make {encoding.width:,} features; the limit is 1 to {MAX_FEATURES:,}"
        )
    unused = [name for name, kept in zip(agreed.texts, categories, strict=True) if not kept]
    notes = [
        f"Column {name!r} is left out: its values are too varied to be categories."
        for name in (*agreed.identifiers, *unused)
    ]
    return state.replace(encoding=encoding).noting(*notes)


STAGE = Stage("names", agree_on_names, sums=2)


def _common_names(site: Site, columns: dict[int, str]) -> Summing[list[Name]]:
    job, width = site.job, 2048 * (len(columns) + 7)
    held: dict[Name, int] = {}
    for number, column in columns.items():
        texts = renamed(column_texts(site.table, column), job.label_map if number == _LABEL else {})
        held |= {(number, value): rows for value, rows in _tally(texts, site.one_per_group).items()}
    selected: Selected = yield Selection(held, keys_per_row=len(columns))
    thin = {} if job.epsilon else {n: rows for n, rows in held.items() if n not in selected.counts}

    sketch = np.zeros(HASHES * width)
    for name in selected.counts:
        sketch[iblt.cells(name, width, _SELECTED)] += _VOTE
    for name, rows in thin.items():
        sketch[iblt.cells(name, width, _THIN)] += rows
    # The sensitivity holds even if all of a row's names share their cells.
    sensitivity = 0 if job.epsilon else len(columns) * HASHES**0.5
    total = yield Contribution(Kind.NAME_COUNTS, sketch, sensitivity, min_noise=1.2, share=0)

    def estimate(name: Name, domain: bytes) -> float:
        return total.values[iblt.cells(name, width, domain)].min()

    def is_shared(name: Name) -> bool:
        return estimate(name, _SELECTED) > 1.5 * _VOTE or estimate(name, _THIN) > MIN_SUPPORT - 0.5

    # A site's unselected rows of a name rarely number more than the threshold and two.
    enough = MIN_SUPPORT - 0.5 + max(0, job.colluders * selected.threshold - 0.5)
    least = {n: enough if job.protected or n != _LABEL else 0.5 for n in columns}
    common = [name for name in thin if estimate(name, _THIN) >= least[name[0]]]
    for number, column in columns.items():
        own = {name: count for name, count in selected.counts.items() if name[0] == number}
        personal = _like_people(own, site.schema.variety(column), is_shared) if own else set()
        common += [name for name in own if name not in personal or site.sites == 1]
    expected = int((total.values[:width] >= min(_VOTE / 2, *least.values())).sum())
    table = iblt.write(sorted(common), 2 * expected + 64)
    return iblt.read((yield Contribution(Kind.NAMES, table, 0, min_noise=0, share=0)).values)


def _like_people(
    own: dict[Name, float], variety: Variety, is_shared: Callable[[Name], bool]
) -> set[Name]:
    """Among many values, those that no other site shares may be patients with several visits."""
    only_here = {name for name in own if not is_shared(name)}
    if variety > Variety.FEW:
        return only_here
    numbered_classes = all(at == _LABEL and is_number(value_key(value)) for at, value in own)
    if variety is Variety.HANDFUL or numbered_classes or len(only_here) <= len(own) / 2:
        return set()
    return {name for name in only_here if own[name] < _MANY_VISITS}


def _tally(texts: Texts, rows: np.ndarray | slice) -> Counter[str]:
    """The rows of each spelling. Spellings count apart, or a lone row's own could be written."""
    codes = texts.codes[rows]
    counts = np.bincount(codes[codes >= 0])
    tally: Counter[str] = Counter()
    for code in np.flatnonzero(counts):
        value = " ".join(texts.values[code].replace("\0", " ").split())
        if len(value.encode()) <= MAX_NAME_BYTES:
            tally[value] += int(counts[code])
    return tally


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
