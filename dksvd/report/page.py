"""Fills the template, page.html, which holds the report's words and layout."""

import numpy as np

from dksvd.aggregation.contribution import MIN_SUPPORT
from dksvd.data.table import DATE_UNITS
from dksvd.models.explanation import Effect
from dksvd.models.metrics import Evaluation
from dksvd.pipeline.model import Model
from dksvd.pipeline.run_record import PHASES
from dksvd.report import charts, figures, prototypes
from dksvd.report.templates import template

_MAX_ERRORS_LISTED = 12
_MIN_ERRORS_PER_NOISE = 4  # among thousands of cells, the noise alone fills many with fewer


def render(model: Model, name: str) -> str:
    """The page, as HTML."""
    with charts.styled():
        return template("page.html", option=_option_value).render(
            model=model,
            name=name,
            figures=figures,
            pictures=prototypes.figures,
            charts=charts,
            confusion_shades=_confusion_shades,
            commonest_errors=_commonest_errors,
            effect_limit=_effect_limit,
            date_units=DATE_UNITS,
            min_rows=MIN_SUPPORT,
            phases=PHASES,
        )


def _confusion_shades(evaluation: Evaluation) -> np.ndarray:
    """Blue for right and orange for wrong. The root of a class's share lets rare errors show."""
    counts = np.array(evaluation.confusion)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    return charts.shades(np.sqrt(shares) * (2 * np.eye(len(counts)) - 1))


def _commonest_errors(evaluation: Evaluation) -> list[tuple[str, str, int]]:
    """The true class, the predicted class and the number of rows."""
    names, errors = list(evaluation.recall), np.array(evaluation.confusion)
    np.fill_diagonal(errors, 0)
    order = np.argsort(-errors, axis=None, kind="stable")[:_MAX_ERRORS_LISTED]
    pairs = zip(*np.unravel_index(order, errors.shape), strict=True)
    return [
        (names[i], names[j], errors[i, j])
        for i, j in pairs
        if errors[i, j] > _MIN_ERRORS_PER_NOISE * evaluation.noise
    ]


def _effect_limit(effects: list[Effect]) -> float:
    largest = (abs(odds) for own in effects for line in own.log_odds.values() for odds in line)
    return 1.1 * max(largest, default=0) or 1


def _option_value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, tuple):
        return ("; " if isinstance(value[0], tuple) else ", ").join(map(_option_value, value))
    return str(value)
