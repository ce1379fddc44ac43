"""Summing the cohort table.

The federation's quantiles give each number column its bins. Sites then count rows by class and bin,
and a class's quartiles are read off those counts.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from dksvd.aggregation.contribution import MIN_SUPPORT, Contribution, Kind
from dksvd.data.encoding import OTHER, Encoding
from dksvd.engine.rows import Rows
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import Census, State
from dksvd.models import intervals
from dksvd.models.cohort import Cohort, CohortColumn, Distribution
from dksvd.models.quantiles import Quantiles
from dksvd.models.tally import whole_counts

_MIN_BINS, _MAX_BINS = 8, 24  # more bins follow a class's shape better, and each adds noise
_MAX_NORMAL_SCORE = 2.4  # of the outer edges. Bins narrow in the tails, where a rare class may lie.
# A number column is described by shares too, if so few values account for so much of it.
_FEW_VALUES, _MIN_FEW_SHARE = 5, 0.9
_MAX_HIDDEN_SHARE = 0.01  # if the noise could hide more missing values, none is no answer
_MAX_BY_CLASS = 50_000  # classes × columns
_QUARTILES = {"lower_quartile": 0.25, "median": 0.5, "upper_quartile": 0.75}
_MAX_RANK_NOISE = 0.06  # as a share of the rows; with more, a median is not given
_MAX_BIN_WIDTH = 1.5  # in interquartile ranges; a place within a wider bin is a guess
_MAX_FINE_NOISE = 0.005  # of the rows; with more, a range of values can pass for a single one
_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class _Cells:
    """How one column's values are counted. The last cell is for missing values."""

    features: slice
    names: tuple[str, ...] = ()  # of categories, or of the few values
    edges: np.ndarray | None = None  # of a number column: its few values, or the tops of its bins
    quantiles: np.ndarray | None = None

    @property
    def size(self) -> int:
        return 1 + (len(self.names) if self.names or self.edges is None else len(self.edges) + 2)

    def of(self, rows: np.ndarray) -> np.ndarray:
        first = rows[:, self.features.start]
        if self.edges is None:
            cells = rows[:, self.features].argmax(axis=1)
        else:
            edges = self.edges.astype(rows.dtype)  # 0.1 is another number in float32
            cells = edges.searchsorted(first)
            if self.names:
                cells[~np.isin(first, edges)] = len(edges)
            else:  # The first cell and the one after the bins hold the two tails.
                cells += first >= edges[0]
        return np.where(np.isnan(first), self.size - 1, cells)

    def distribution(self, noisy: np.ndarray, noise: float) -> Distribution:
        counts = whole_counts(noisy[:-1], noisy[:-1].sum())
        known, floor = counts.sum(), max(MIN_SUPPORT, 3 * noise)
        rest = noise * math.sqrt(len(counts))

        def share(rows: float, others: float) -> float | None:
            found = intervals.share(rows, others, noise, rest)
            return round(found.value, 4) if found else None

        shares = {
            name: share(rows, known - rows) if rows >= floor else None
            for name, rows in zip(self.names, counts, strict=False)
        }
        missing = share(noisy[-1] if noisy[-1] >= floor else 0, known * (known >= floor))
        if missing == 0 and floor > max(MIN_SUPPORT, _MAX_HIDDEN_SHARE * known):
            missing = None
        enough = known >= max(4 * MIN_SUPPORT, rest / 2 / _MAX_RANK_NOISE)
        quartiles = self._quartiles(counts, noise) if enough else []
        return Distribution(
            missing=missing, shares=shares, **dict(zip(_QUARTILES, quartiles, strict=False))
        )

    def _quartiles(self, counts: np.ndarray, noise: float) -> list[float]:
        """Within a bin, these rows are taken to lie as all rows do."""
        if self.edges is None or self.quantiles is None:
            return []
        wanted = np.array([*_QUARTILES.values()])
        below = counts[:-1].cumsum()
        if self.names:
            if below[-1] < _MIN_FEW_SHARE * counts.sum():
                return []
            return self.edges[below.searchsorted(wanted * below[-1])].tolist()
        wanted *= counts.sum()
        if wanted[0] <= below[0] or wanted[-1] > below[-1]:  # Nothing is known within a tail.
            return []
        first = self.quantiles.searchsorted(self.edges[0])
        ranks = self.quantiles.searchsorted(self.edges, "right") - 1
        places = np.rint(np.interp(wanted, below, [first, *ranks])).astype(int)
        found, bins = self.quantiles[places], below.searchsorted(wanted)
        widths = np.diff(self.edges, prepend=self.edges[0])[bins - 1]
        if noise > max(MIN_SUPPORT, _MAX_FINE_NOISE * counts.sum()):
            # The federation's quantiles are then coarse, which can itself widen one half.
            sure = widths <= _MAX_BIN_WIDTH * 2 * np.diff(found).min()
        else:
            shared = np.count_nonzero(self.quantiles == found[:, None], axis=1) > 1  # by many rows
            sure = shared | (widths <= _MAX_BIN_WIDTH * np.ptp(found))
        return found.tolist() if sure.all() else []


def sum_cohort(site: Site, state: State) -> Summing[State]:
    encoding, census, noise = state.encoding, state[Census], 0.0
    cells, columns = _cells(state, bool(site.job.epsilon)), {}
    notes, shown = encoding.column_notes(), census.learned & (census.counts >= MIN_SUPPORT)
    classes = encoding.classes if len(encoding.classes) * len(cells) <= _MAX_BY_CLASS else ()
    if classes != encoding.classes:
        state = state.noting("There are too many classes and columns to describe each class.")
    if cells:
        own = _count(site.rows(state, "learning"), [*cells.values()], encoding, len(classes))
        # A row is in one cell of each column, once among all rows and once in its class.
        sensitivity = math.sqrt(len(cells) * (2 if classes else 1))
        total = yield Contribution(Kind.HISTOGRAMS, own, sensitivity, min_noise=1)
        ends, noise = np.cumsum([column.size for column in cells.values()]), total.noise
        for (name, column), counts in zip(
            cells.items(), np.hsplit(total.values.astype(float), ends[:-1]), strict=True
        ):
            overall, *each = (column.distribution(line, noise) for line in counts)
            by_class = dict(zip(classes, each, strict=True))
            columns[name] = CohortColumn(kind=notes[name], overall=overall, by_class=by_class)
    sizes = zip(encoding.classes, census.counts, shown, strict=False)
    cohort = Cohort(
        label=encoding.columns.label,
        rows=census.counts.sum(),
        classes={name: rows if enough else None for name, rows, enough in sizes},
        columns=columns,
        left_out={name: note for name, note in notes.items() if note.startswith("left out")},
        noise=noise or census.noise,
        notes=[note for note in state.notes if note not in encoding.column_lines()],
    )
    return state.having(cohort)


STAGE = Stage("describing", sum_cohort)


def _cells(state: State, private: bool) -> dict[str, _Cells]:
    """None for images, whose pixels no one would read about."""
    if (quantiles := state.get(Quantiles)) is None:
        return {}
    encoding, census, cells = state.encoding, state[Census], {}
    smallest = census.counts[census.learned].min()
    bins = _MIN_BINS if private else int(np.clip(2 * math.sqrt(smallest), _MIN_BINS, _MAX_BINS))
    levels = ndtr(np.linspace(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE, bins - 1))
    # The ends are cut off, so that no figure comes near the least or the greatest value.
    tail = min(0.25, MIN_SUPPORT / census.counts.sum())
    inner = quantiles.at(np.linspace(0, 1, quantiles.values.shape[1]).clip(tail, 1 - tail))
    for place, name in enumerate(encoding.columns.numbers):
        values, repeats = np.unique(inner[place], return_counts=True)
        features, values = slice(place, place + 1), values[repeats > 1]
        few = (
            len(values) <= _FEW_VALUES
            and repeats[repeats > 1].sum() >= _MIN_FEW_SHARE * repeats.sum()
        )
        if few and quantiles.present[place]:
            names = (*(f"{value:.12g}" for value in values), OTHER)
            cells[name] = _Cells(features, names, values, inner[place])
        else:
            edges = np.unique(np.quantile(inner[place], levels, method="nearest"))
            cells[name] = _Cells(features, (), edges, inner[place])
    start = len(encoding.columns.numbers)
    for name, categories in zip(encoding.columns.texts, encoding.categories, strict=True):
        if categories:
            cells[name] = _Cells(slice(start, start := start + len(categories)), categories)
    return cells


def _count(rows: Rows, cells: list[_Cells], encoding: Encoding, classes: int) -> np.ndarray:
    """A line for all rows, and then one for each class."""
    starts = np.cumsum([0, *(column.size for column in cells)])
    counts = np.zeros((max(1, classes), starts[-1]))
    for block in rows.blocks(max(64, _BLOCK_VALUES // encoding.width)):
        features, lines = block.features(), block.labels * bool(classes) * starts[-1]
        places = np.array([column.of(features) for column in cells]) + starts[:-1, None] + lines
        counts += np.bincount(places.ravel(), minlength=counts.size).reshape(counts.shape)
    return np.vstack([counts.sum(axis=0), counts]) if classes else counts
