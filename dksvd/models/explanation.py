"""What a model has learned about each column, as plain records."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np

from dksvd.base.records import Record, Tagged
from dksvd.data.encoding import Encoding
from dksvd.models.predictor import Ensemble
from dksvd.sparse.threads import map_blocks

# Each column can cost a prediction for each row, so more than these go in runs of neighbours.
_MAX_SPANS, _MAX_SIGNAL_SPANS = 256, 16
_BLOCK_LOGITS, _BLOCK_ROWS = 2**21, (8, 1024)  # that a thread holds at once


class Effect(Record):
    """How the log-odds of each class change with one column, while the others stay as they are."""

    column: str
    values: tuple[float, ...] = ()  # of a number column, rising; straight lines join them
    categories: tuple[str, ...] = ()  # of a text column
    # By class, one for each value or category; zero at the column's typical value. Of two
    # classes, only the second is listed.
    log_odds: dict[str, tuple[float, ...]]
    missing: dict[str, float] = {}  # the same for an empty cell, if the column has such cells


class OddsRatio(Record):
    """For the second of two classes, with the other columns held fixed."""

    column: str
    term: str  # "per unit", "missing", or a category against the reference, as in "b vs a"
    # Both are None if the rows cannot tell this term from the others.
    ratio: float | None
    interval: tuple[float, float] | None  # 95%


class Explanation(Tagged):
    # By column, the largest first: the mean change in a row's probabilities, from 0 to 1, when
    # the column is set to its typical value. Very many columns go in runs, named "first to last".
    importance: dict[str, float] = {}
    effects: tuple[Effect, ...] = ()  # of a table's columns, in the same order
    odds_ratios: tuple[OddsRatio, ...] = ()
    # An encoded row of medians and commonest categories, with None for a mostly empty column.
    typical: tuple[float | None, ...] = ()
    signal: bool = False  # whether the columns are many of one kind, such as a spectrum's
    leading: tuple[str, ...] = ()  # columns of a wide table that are never in a run

    def spans(self, encoding: Encoding) -> dict[str, slice]:
        """The features behind each name in `importance`."""
        spans = column_spans(encoding)
        names, count = [*spans], min(len(spans), _MAX_SIGNAL_SPANS if self.signal else _MAX_SPANS)
        alone = np.flatnonzero(np.isin(names, self.leading))
        cuts = sorted({*np.arange(count + 1) * len(names) // count, *alone, *alone + 1})
        ends = ((names[start], names[end - 1]) for start, end in pairwise(cuts))
        return {
            first if first == last else f"{first} to {last}": slice(
                spans[first].start, spans[last].stop
            )
            for first, last in ends
        }


def column_spans(encoding: Encoding) -> dict[str, slice]:
    """The features of each column. A text column without categories has none, and is left out."""
    columns = encoding.columns
    names, widths = [*columns.numbers], [1] * len(columns.numbers)
    if encoder := columns.pretrained:  # Its features mean something only together.
        names[-encoder.width :], widths[-encoder.width :] = [encoder.column], [encoder.width]
    widths += map(len, encoding.categories)
    spans = zip((*names, *columns.texts), accumulate(widths), widths, strict=True)
    return {name: slice(end - width, end) for name, end, width in spans if width}


def compare_with_typical(
    ensemble: Ensemble,
    features: np.ndarray,
    typical: np.ndarray,
    spans: dict[str, slice],
    compare: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """(spans, rows): how each row's logits compare with those it would have if a span were typical.

    compare is given a block's logits (rows, classes), and the others (spans, rows, classes).
    """
    of_inputs = np.repeat(np.arange(len(spans)), [own.stop - own.start for own in spans.values()])
    logits = ensemble.logits(features)

    def work(part: slice) -> np.ndarray:
        # NumPy reduces over a few classes far faster if they are outermost in memory.
        others = np.moveaxis(np.repeat(logits[part].T[:, None], len(spans), axis=1), 0, -1)
        for weight, member in zip(ensemble.weights, ensemble.members, strict=True):
            others += np.float64(weight) * member.changes(features[part], typical, of_inputs)
        return compare(logits[part], others)

    rows = np.clip(_BLOCK_LOGITS // (len(spans) * logits.shape[1]), *_BLOCK_ROWS)
    return np.hstack([np.empty((len(spans), 0)), *map_blocks(work, len(features), int(rows))])


def log_odds(logits: np.ndarray, place: np.ndarray | int) -> np.ndarray:
    """Of one class against all others. The class may be one for each row."""
    own = np.arange(logits.shape[-1]) == np.expand_dims(place, -1)
    others = logits + np.where(own, -np.inf, 0)
    top = others.max(axis=-1)
    # SciPy's logsumexp would take longer than the predictions do.
    return (logits * own).sum(axis=-1) - top - np.log(np.exp(others - top[..., None]).sum(axis=-1))
