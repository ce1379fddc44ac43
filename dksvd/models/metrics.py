"""Test figures from a summary, so that one file and a whole federation are scored by the same code.

A figure is None where there are too few rows for it, or the noise would drown it.
"""

import math
from typing import Literal

import numpy as np
from scipy.special import expit

from dksvd.base.records import Record, Tagged
from dksvd.models import intervals
from dksvd.models.intervals import Estimate, Z
from dksvd.models.scores import LADDER, Bins, Scored
from dksvd.models.tally import Summary, Tally

Interval = tuple[float, float]  # 95%, for the choice of test rows and the noise together

_USUAL_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_MAX_CURVE_POINTS, _CALIBRATION_GROUPS = 100, 10  # where there is no noise to limit them
_MAX_RELATIVE_NOISE = 0.5  # the noise's margin in a loss, beside the loss of a guess


class Threshold(Record):
    """What follows if the second class is predicted wherever its probability is above this."""

    threshold: float
    sensitivity: Estimate | None
    specificity: Estimate | None
    ppv: Estimate | None
    npv: Estimate | None


class CalibrationBin(Record):
    """The second class's mean probability and its share of the rows.

    With more classes, the mean probability of the predicted class, and how often it was right.
    """

    rows: int
    predicted: float
    observed: Estimate


class Evaluation(Tagged):
    rows: int
    error: float
    accuracy: float
    accuracy_interval: Interval
    balanced_accuracy: float | None  # None if noise hides a class, as it would flatter the rest
    recall: dict[str, float | None]
    auroc: float | None  # two classes only
    auroc_interval: Interval | None
    confusion: tuple[tuple[int, ...], ...]  # a row for each true class
    noise: float  # standard deviation of the noise in each count that was summed

    # Release 0.1.0 stored none of the following.
    balanced_accuracy_interval: Interval | None = None
    recall_intervals: dict[str, Interval] = {}
    log_loss: float | None = None
    log_loss_interval: Interval | None = None
    brier: float | None = None  # as in scikit-learn: up to 1 for two classes, and 2 for more
    brier_interval: Interval | None = None
    calibration: tuple[CalibrationBin, ...] = ()
    thresholds: tuple[Threshold, ...] = ()  # two classes only, like the curves
    roc: tuple[tuple[float, float], ...] = ()  # 1 − specificity, and sensitivity
    precision_recall: tuple[tuple[float, float], ...] = ()  # recall, and precision
    sites: dict[str, "Evaluation"] = {}  # the figures on a site's own rows, where they may be given
    folds: dict[str, "Evaluation"] = {}  # those of each fold, by its number
    cross_validated: Literal["folds", "sites"] | None = None  # what was left out in turn

    def estimate(self, name: str) -> Estimate | None:
        """A figure together with its interval, if it has both."""
        value, interval = getattr(self, name), getattr(self, f"{name}_interval")
        return interval and Estimate(value=value, low=interval[0], high=interval[1])

    @property
    def commonest_share(self) -> float:
        """The accuracy of always predicting the commonest class."""
        return max(map(sum, self.confusion)) / max(self.rows, sum(map(sum, self.confusion)))


def exact_figures(classes: tuple[str, ...], rows: Scored, unknown: int = 0) -> Evaluation | None:
    """Of rows that are all at hand, without noise."""
    tally = Tally(len(classes), Bins.exact())
    return figures(classes, tally.summary(tally.vector(rows, unknown)))


def figures(classes: tuple[str, ...], summary: Summary) -> Evaluation | None:
    confusion, noise = summary.confusion, summary.total_noise
    rows, right = int(confusion.sum()) + summary.unknown, confusion.diagonal()
    accuracy = intervals.share(right.sum(), rows - right.sum(), noise, noise)
    if accuracy is None or not confusion.any():
        return None
    by_class = zip(classes, right, confusion.sum(axis=1) - right, summary.class_noise, strict=True)
    shares = {name: intervals.share(hits, misses, *own) for name, hits, misses, own in by_class}
    recall = {name: share for name, share in shares.items() if share}
    hidden = noise and len(recall) < len(classes)
    auroc = None
    if len(classes) == 2:
        auroc = intervals.auroc(summary.histogram, summary.noise, summary.bins.spread)
    estimates = {
        "accuracy": accuracy,
        "balanced_accuracy": None if hidden else intervals.mean_share([*recall.values()]),
        "auroc": auroc,
        "log_loss": _log_loss(summary),
        "brier": _brier(summary),
    }
    fields: dict[str, object] = dict(_curves(summary)) if auroc else {}
    for name, found in estimates.items():
        fields |= {name: found and found.value, f"{name}_interval": found and found.interval}
    return Evaluation.model_validate(
        fields
        | {
            "rows": rows,
            "error": (rows - right.sum()) / rows,
            "recall": {name: share and share.value for name, share in shares.items()},
            "recall_intervals": {name: share.interval for name, share in recall.items()},
            "confusion": confusion.tolist(),
            "noise": summary.noise,
            "calibration": _calibration(summary),
            "thresholds": _thresholds(summary) if len(classes) == 2 else (),
        }
    )


def _mean_loss(summary: Summary, place: int, most: float) -> tuple[float, float]:
    """A mean over the rows of known classes, and its noise, which the number of rows adds to."""
    rows = summary.confusion.sum()
    mean = float(np.clip(summary.losses[place] / rows, 0, most))
    noise = math.hypot(summary.loss_noise[place], mean * summary.total_noise * math.sqrt(2))
    return mean, noise / rows


def _log_loss(summary: Summary) -> Estimate | None:
    rows, most = summary.confusion.sum(), summary.bins.max_loss
    mean, noise = _mean_loss(summary, 0, most)
    # Each error costs at least log 2, so a smaller mean would contradict the confusion matrix.
    mean = max(mean, math.log(2) * (1 - summary.confusion.trace() / rows))
    # Each row's loss is over twice its squared error, so the Brier score is a floor too.
    mean = max(mean, 2 * _mean_loss(summary, 2, 1)[0])
    if Z * noise > _MAX_RELATIVE_NOISE * math.log(len(summary.confusion)):
        return None
    variance = max(0, sum(_mean_loss(summary, 1, most**2)) - mean**2)
    margin = Z * math.sqrt(variance / rows + noise**2)
    # Losses have a long upper tail, of which few rows may hold none: allow for one more bad row.
    tail = Z**2 * math.log(len(summary.confusion)) / rows
    return Estimate(value=mean, low=max(0, mean - margin), high=mean + margin + tail)


def _brier(summary: Summary) -> Estimate | None:
    rows, scale = summary.confusion.sum(), 1 if len(summary.confusion) == 2 else 2
    mean, noise = _mean_loss(summary, 2, 1)
    mean = max(mean, (1 - summary.confusion.trace() / rows) / 4)  # each error costs a quarter
    found = intervals.bounded(mean, rows, noise)
    if found is None or Z * noise > _MAX_RELATIVE_NOISE * (1 - 1 / len(summary.confusion)) / 2:
        return None
    return Estimate(value=scale * mean, low=scale * found.low, high=scale * found.high)


def _thresholds(summary: Summary) -> list[Threshold]:
    edges, counts, table = summary.bins.edges, summary.histogram, []
    for place in np.flatnonzero(np.isin(edges, LADDER)):
        threshold = round(float(expit(edges[place])), 6)
        if not summary.noise and threshold not in _USUAL_THRESHOLDS:
            continue
        (tn, fp), (fn, tp) = np.add.reduceat(counts, [0, int(place) + 1], axis=1)
        below, above = summary.noise * np.sqrt([place + 1, len(edges) - place])
        line = Threshold(
            threshold=threshold,
            sensitivity=intervals.share(tp, fn, above, below),
            specificity=intervals.share(tn, fp, below, above),
            ppv=intervals.share(tp, fp, above, above),
            npv=intervals.share(tn, fn, below, below),
        )
        table += [line] if line.sensitivity or line.specificity else []
    return table


def _merged(summary: Summary, groups: int) -> np.ndarray:
    """Where each group of bins starts. The bins of a noisy summary are few already."""
    sizes = summary.histogram.sum(axis=0)
    if summary.noise:
        return np.arange(len(sizes))
    group = (sizes.cumsum() - sizes) * groups // sizes.sum()
    return np.flatnonzero(np.diff(group, prepend=-1))


def _calibration(summary: Summary) -> list[CalibrationBin]:
    starts, counts = _merged(summary, _CALIBRATION_GROUPS), summary.histogram
    expected = np.add.reduceat(counts.sum(axis=0) * summary.bins.risks, starts)
    groups = zip(*np.add.reduceat(counts, starts, axis=1), expected, strict=True)
    return [
        CalibrationBin(rows=no + yes, predicted=total / (no + yes), observed=observed)
        for no, yes, total in groups
        if (observed := intervals.share(yes, no, summary.noise, summary.noise))
    ]


def _curves(summary: Summary) -> dict[str, list[list[float]]]:
    """From the highest threshold to the lowest."""
    counts = np.add.reduceat(summary.histogram, _merged(summary, _MAX_CURVE_POINTS), axis=1)
    above = counts[:, ::-1].cumsum(axis=1)
    rates, flagged = above / above[:, -1:], above.sum(axis=0)
    clear = flagged > intervals.MIN_ROWS_PER_NOISE * summary.noise * math.sqrt(2)
    precision = np.stack([rates[1, clear], above[1, clear] / flagged[clear]])
    return {
        "roc": [[0, 0], *rates.T.round(4).tolist()],
        "precision_recall": precision.T.round(4).tolist(),
    }
