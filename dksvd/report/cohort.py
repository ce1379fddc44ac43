"""The cohort table as rows of text, as a page, and as CSV."""

import math
from collections.abc import Iterator

import numpy as np

from dksvd.files.predictions import csv_cell
from dksvd.models.cohort import Cohort, CohortColumn, Distribution
from dksvd.report.figures import ABSENT, Rows
from dksvd.report.templates import template

_ALL = "all rows"
_QUARTILES = "median", "lower_quartile", "upper_quartile"


def cohort_rows(cohort: Cohort) -> Rows:
    sizes = (ABSENT if rows is None else f"{rows:,}" for rows in cohort.classes.values())
    rows = [["", _ALL, *cohort.classes], ["rows", f"{cohort.rows:,}", *sizes]]
    for name, column in cohort.columns.items():
        parts = _parts(cohort, column)
        if _shown_values(column):
            rows.append([name, *[""] * len(parts)])
        else:
            rows.append([name, *(_median_text(own, column) for own in parts)])
        for value in _shown_values(column):
            rows.append([f"  {value}", *(_percent(own.shares.get(value)) for own in parts)])
        if column.overall.missing is None or any(own.missing for own in parts):
            rows.append(["  (missing)", *(_percent(own.missing) for own in parts)])
    return rows


def legend(cohort: Cohort) -> list[str]:
    noise = f"Each count carried noise of ±{cohort.noise:.1f}, so all figures are approximate."
    return [
        "Numbers are given as the median, with the quartiles in brackets.",
        "Shares of values are among the rows that have one.",
        f"{ABSENT} marks a figure that has too few rows, or is too uncertain, to show.",
        *[noise] * bool(cohort.noise),
    ]


def remarks(cohort: Cohort) -> list[str]:
    return [*(f"{name!r} is {why}." for name, why in cohort.left_out.items()), *cohort.notes]


def cohort_page(cohort: Cohort, name: str) -> str:
    return template("cohort.html").render(
        cohort=cohort,
        name=name,
        rows=cohort_rows(cohort),
        legend=legend(cohort),
        remarks=remarks(cohort),
    )


def cohort_csv(cohort: Cohort) -> str:
    """One figure to a cell, which is empty if there are too few rows for it."""
    cells = (("" if cell is None else str(cell) for cell in row) for row in _figures(cohort))
    return "".join(",".join(map(csv_cell, row)) + "\n" for row in cells)


def _figures(cohort: Cohort) -> Iterator[list[object]]:
    yield ["column", "statistic", "value", _ALL, *cohort.classes]
    yield [None, "rows", None, cohort.rows, *cohort.classes.values()]
    for name, column in cohort.columns.items():
        parts = _parts(cohort, column)
        yield [name, "missing", None, *(own.missing for own in parts)]
        for field in _QUARTILES if any(own.median is not None for own in parts) else ():
            yield [name, field, None, *(_number(getattr(own, field), column) for own in parts)]
        for value in _shown_values(column):
            yield [name, "share", value, *(own.shares.get(value) for own in parts)]


def _parts(cohort: Cohort, column: CohortColumn) -> list[Distribution]:
    return [column.overall, *(column.by_class.get(name, Distribution()) for name in cohort.classes)]


def _shown_values(column: CohortColumn) -> list[str]:
    return [value for value, share in column.overall.shares.items() if share is not None]


def _percent(share: float | None) -> str:
    return ABSENT if share is None else f"{share:.1%}"


def _median_text(own: Distribution, column: CohortColumn) -> str:
    if own.median is None:
        return ABSENT
    return "{} ({} to {})".format(*(_number(getattr(own, name), column) for name in _QUARTILES))


def _number(value: float | None, column: CohortColumn) -> str | None:
    """With two digits of the column's interquartile range, which is all that the noise leaves."""
    if value is None:
        return None
    if column.kind == "dates":
        return str(np.datetime64(round(value), "s").astype("datetime64[D]"))
    # A class may have quartiles where all rows together have none.
    spread = _spread(column.overall) or max(map(_spread, column.by_class.values()), default=0)
    if spread <= 0 or column.overall.shares:
        return f"{value:.6g}"
    return f"{value:z.{max(0, 1 - math.floor(math.log10(spread)))}f}"


def _spread(own: Distribution) -> float:
    return (own.upper_quartile or 0) - (own.lower_quartile or 0)
