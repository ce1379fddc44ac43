"""The test figures and the confusion matrix."""

from xml.etree.ElementTree import Element

import numpy as np

from dksvd.metrics import Evaluation
from dksvd.model import Model
from dksvd_cli.report.markup import (
    aside,
    columns,
    folded,
    meter,
    png_address,
    section,
    shades,
    shortened,
    table,
    tag,
    tiles,
)

_MOST_IN_A_TABLE, _MOST_CONFUSIONS = 26, 12


def scores_section(model: Model) -> Element | None:
    figures = model.evaluation
    if not model.encoding.classes:
        return None
    if figures is None:
        lack = "This model had no test rows, or too few. Score it on a file with dksvd evaluate."
        return section("Test figures", tag("p", lack))
    low, high = figures.accuracy_interval
    words = "The test rows took no part in training, tuning or calibration."
    if figures.noise:
        words += (
            f" Each count carries its own noise of ±{figures.noise:.1f}, so a small count may be "
            "noise alone, and the matrix need not add up to the figures."
        )
    return section(
        "Test figures",
        tiles(
            (f"{figures.accuracy:.2%}", f"accuracy (95% interval {low:.1%} to {high:.1%})"),
            (f"{figures.error:.2%}", "error"),
            (
                "–" if (balanced := figures.balanced_accuracy) is None else f"{balanced:.2%}",
                "balanced accuracy",
            ),
            *([] if figures.auroc is None else [(f"{figures.auroc:.3f}", "AUROC")]),
            (f"{figures.rows:,}", "test rows"),
        ),
        *(_as_table(figures) if len(figures.recall) <= _MOST_IN_A_TABLE else _as_picture(figures)),
        aside(words),
    )


def _depths(figures: Evaluation) -> np.ndarray:
    """Blue for right and orange for wrong. The root of a class's share lets rare errors show."""
    counts = np.array(figures.confusion)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    return np.sqrt(shares) * (2 * np.eye(len(counts)) - 1)


def _recall(share: float | None) -> Element | str:
    return "too few rows" if share is None else meter(share, f"{share:.1%}")


def _as_table(figures: Evaluation) -> list[Element]:
    def cell(count: int, depth: float) -> Element:
        colour = "background:rgb({:.0f} {:.0f} {:.0f})".format(*shades(np.array(depth)))
        kind = "deep" if abs(depth) > 0.75 else "" if count else "zero"
        return tag("td", f"{count:,}", style=colour, class_=kind)

    rows = [
        [name, *map(cell, counts, depths), _recall(recall)]
        for (name, recall), counts, depths in zip(
            figures.recall.items(), figures.confusion, _depths(figures), strict=True
        )
    ]
    header = ["", *(shortened(name, 24) for name in figures.recall), "recall"]
    return [tag("figure", _caption(), table(header, rows, "confusion"))]


def _as_picture(figures: Evaluation) -> list[Element]:
    names, errors = list(figures.recall), np.array(figures.confusion)
    np.fill_diagonal(errors, 0)
    order = np.argsort(-errors, axis=None, kind="stable")[:_MOST_CONFUSIONS]
    commonest = [
        [names[true], names[taken], f"{errors[true, taken]:,}"]
        for true, taken in zip(*np.unravel_index(order, errors.shape), strict=True)
        if errors[true, taken]
    ]
    address = png_address(shades(_depths(figures)))
    picture = tag("img", src=address, alt="the confusion matrix", class_="matrix")
    listed = table(["class", "taken for", "rows"], commonest)
    recalls = [[name, _recall(recall)] for name, recall in figures.recall.items()]
    return [
        columns(
            tag("figure", _caption(), picture),
            tag("figure", tag("figcaption", tag("b", "Commonest errors")), listed)
            if commonest
            else None,
        ),
        folded("Recall of each class, in the matrix's order", table(["class", "recall"], recalls)),
    ]


def _caption() -> Element:
    words = ": a row for each true class, a column for each prediction"
    return tag("figcaption", tag("b", "Confusion matrix"), words)
