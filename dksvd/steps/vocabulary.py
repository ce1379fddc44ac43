"""Agreeing on the names of classes and categories, without showing rare ones or who holds which.

A site that holds a name can take its own share out of the sum of names, and see whether another
site wrote it too. So no site may write a name because of one row. There are two ways to qualify:

- The site's own noisy count of the name passes a threshold, and the name is *selected*.
- The name is spread thinly: the sites that did not select it hold so many rows of it together that
  no one of them can account for them. These rows are summed in a noisy count-min sketch. This way
  is closed under --epsilon.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from dksvd.aggregation.contribution import MIN_SUPPORT, Contribution, Kind, Selected, Selection
from dksvd.base.errors import Refusal
from dksvd.base.limits import MAX_CLASSES, MAX_FEATURES, MAX_NAME_BYTES
from dksvd.data.columns import category_texts, column_texts, need_column, renamed
from dksvd.data.encoding import OTHER, Encoding
from dksvd.data.schema import Variety
from dksvd.data.spellings import merged, tidy, told_apart
from dksvd.data.table import Texts, is_number, value_key
from dksvd.engine.offers import label_column
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import State
from dksvd.steps import iblt
from dksvd.steps.iblt import HASHES, Name

_LABEL = 0  # the label is column 0, and the text columns follow
_APART = 2**20  # added to a column's number, it marks a key whose spellings a site tells apart
_ALL_ROWS: Name = (2 * _APART, "")  # counted like a name that every row has
_SELECTED, _THIN = b"selected", b"thin"  # the two kinds of entry in the sketch
_VOTE = 20  # what selecting a name adds to the sketch, well above the noise
_MANY_VISITS = 30  # a value with this many rows is unlikely to be one patient
_MIN_SHARE = 0.003  # of a site's rows, for a value among more than a hundred to be named


def agree_on_names(site: Site, state: State) -> Summing[State]:
    job, table, agreed = site.job, site.table, state.encoding.columns
    texts = [need_column(table, name, "the job") for name in agreed.texts]
    levels = {need_column(table, name, "--levels"): own for name, own in job.levels.items()}
    columns = {number: name for number, name in enumerate(texts, 1) if name not in levels}
    label = label_column(site.schema, job)
    if label is not None and not job.classes:
        columns[_LABEL] = label
    names = (yield from _common_names(site, columns)) if columns else []

    def values(number: int, listed: Iterable[str]) -> tuple[str, ...]:
        found = [name for at, name in names if at == number]
        apart = {key for at, key in names if at == number + _APART}
        return tuple(dict.fromkeys(map(tidy, listed))) or merged(found, apart)

    classes = values(_LABEL, job.classes)
    if label is not None and not 2 <= len(classes) <= MAX_CLASSES:
        raise Refusal(
            f"found {len(classes)} class(es) with enough {site.unit}s in the label column, but 2 "
            f"to {MAX_CLASSES:,} are needed: check --label, or list the classes with --classes"
        )
    categories = [values(number, levels.get(name, ())) for number, name in enumerate(texts, 1)]
    for place, name in enumerate(agreed.texts):
        if categories[place] and name in agreed.varied:
            categories[place] = tuple(dict.fromkeys([*categories[place], OTHER]))
    encoding = Encoding(
        columns=agreed, categories=tuple(categories), classes=classes, label_map=job.label_map
    )
    if not 1 <= encoding.width <= MAX_FEATURES:
        raise Refusal(
            f"the columns make {encoding.width:,} features; the limit is 1 to {MAX_FEATURES:,}"
        )
    return state.replace(encoding=encoding).noting(*_notes(encoding))


STAGE = Stage("agreeing on classes and categories", agree_on_names, sums=2)


def _notes(encoding: Encoding) -> Iterator[str]:
    columns = encoding.columns
    if not columns.image_shape:
        yield from encoding.column_lines()
    lists = [encoding.classes, *encoding.categories]
    for name, listed in zip([columns.label, *columns.texts], lists, strict=True):
        keys = Counter(map(value_key, listed))
        if alike := [repr(value) for value in listed if keys[value_key(value)] > 1]:
            yield f"In {name!r}, these differ, since one site uses them all: {', '.join(alike)}."
    if columns.partly_missing:
        names = ", ".join(map(repr, columns.partly_missing[:20]))
        yield (
            f"Not all sites have the same --missing codes for {names}. "
            "The model knows only the shared ones, so give `predict` any others."
        )
    if columns.thinning > 1:
        yield f"Each site uses a random one in {columns.thinning:,} of its rows, and counts those."


def _common_names(site: Site, columns: dict[int, str]) -> Summing[list[Name]]:
    job, width = site.job, 2048 * (len(columns) + 7)
    held: dict[Name, int] = {}
    for number, column in columns.items():
        texts = (column_texts if number == _LABEL else category_texts)(site.table, column)
        texts = renamed(texts, job.label_map if number == _LABEL else {})
        held |= {(number, value): rows for value, rows in _tally(texts, site.one_per_group).items()}
    # Where there are hundreds of values, only the commonest are named.
    variety = {number: site.schema.variety(column) for number, column in columns.items()}
    long_tailed = {n for n in columns if n != _LABEL and variety[n] > Variety.CATEGORIES}
    short_tailed = columns.keys() - long_tailed
    if long_tailed:
        held[_ALL_ROWS] = len(np.arange(len(site.table))[site.one_per_group])
    selected: Selected = yield Selection(held, keys_per_row=len(columns) + bool(long_tailed))
    # Without protection nothing is selected, so that the names do not depend on who holds a row.
    exact = {name: rows for name, rows in held.items() if name[0] not in short_tailed}
    counts = selected.counts if job.protected else exact
    floor = max(MIN_SUPPORT, _MIN_SHARE * counts.get(_ALL_ROWS, np.inf))
    frequent = {
        name: count
        for name, count in counts.items()
        if name[0] in short_tailed or (name[0] in long_tailed and count >= floor)
    }
    thin = {
        name: rows
        for name, rows in held.items()
        if name[0] in short_tailed and name not in counts and not job.epsilon
    }

    sketch = np.zeros(HASHES * width)
    for name in frequent:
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
    for number in columns:
        own = {name: count for name, count in frequent.items() if name[0] == number}
        guarded = job.protected and site.sites > 1
        personal = _like_people(own, variety[number], is_shared) if guarded else set()
        common += [name for name in own if name not in personal]
        apart = told_apart(value for at, value in common if at == number)
        common += [(number + _APART, key) for key in apart]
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
        value = tidy(texts.values[code])
        if len(max(value, value_key(value), key=len).encode()) <= MAX_NAME_BYTES:
            tally[value] += int(counts[code])
    return tally
