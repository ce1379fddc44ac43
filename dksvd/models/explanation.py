"""What a model has learned about each column, as plain records."""

from dksvd.base.records import Record, Tagged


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
    # the column is set to its typical value. A signal's columns go in runs, named "first to last".
    importance: dict[str, float] = {}
    effects: tuple[Effect, ...] = ()  # of a table's columns, in the same order
    odds_ratios: tuple[OddsRatio, ...] = ()
    typical: tuple[float, ...] = ()  # an encoded row of medians and commonest categories
