"""The cohort table: what the rows are like, overall and by class.

A figure is None where too few rows stand behind it, or the noise would drown it.
"""

from dksvd.base.records import Record, Tagged


class Distribution(Record):
    """Of one column in one set of rows."""

    missing: float | None = None  # a share of the rows; zero if too few to show
    lower_quartile: float | None = None
    median: float | None = None
    upper_quartile: float | None = None
    # Of the rows with a value: for categories, and for numbers that take only a few values.
    shares: dict[str, float | None] = {}


class CohortColumn(Record):
    kind: str  # as in Encoding.column_notes
    overall: Distribution
    by_class: dict[str, Distribution] = {}


class Cohort(Tagged):
    label: str | None
    rows: int
    classes: dict[str, int | None]  # the rows of each
    columns: dict[str, CohortColumn]
    left_out: dict[str, str]  # columns, and why
    noise: float  # standard deviation of the noise in each count that was summed
    notes: tuple[str, ...] = ()
