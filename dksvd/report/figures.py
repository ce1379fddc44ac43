"""Test figures as rows of text, which the terminal and the report both show."""

from collections.abc import Mapping
from statistics import mean, stdev

from dksvd.models.intervals import Estimate
from dksvd.models.metrics import Evaluation

ABSENT = "–"
FIGURES = {
    "auroc": ("AUROC", ".3f"),
    "accuracy": ("accuracy", ".1%"),
    "balanced_accuracy": ("balanced accuracy", ".1%"),
    "log_loss": ("log-loss", ".3f"),
    "brier": ("Brier score", ".3f"),
}
"""Each field of an Evaluation, with its name for people and its format."""

Rows = list[list[str]]  # the first is the head


def scored_rows(test: Evaluation) -> str:
    rows = f"{'about ' * bool(test.noise)}{test.rows:,}"
    if test.cross_validated == "sites":
        return f"{rows} rows, each scored by a model of the other sites"
    if test.cross_validated:
        return f"{rows} rows, each scored by a model of the other folds"
    return f"{rows} test rows"


def with_interval(found: Estimate | None, form: str = ".0%") -> str:
    return f"{found.value:{form}} ({found.low:{form}} to {found.high:{form}})" if found else ABSENT


def figure_text(test: Evaluation, name: str) -> str:
    """Release 0.1.0 stored some figures without an interval."""
    value, form = getattr(test, name), FIGURES[name][1]
    if value is not None and not test.estimate(name):
        return format(value, form)
    return with_interval(test.estimate(name), form)


def recall_text(test: Evaluation, name: str) -> str:
    if (value := test.recall[name]) is None:
        return ABSENT
    interval = test.recall_intervals.get(name)
    return f"{value:.1%}" + (" ({:.0%} to {:.0%})".format(*interval) if interval else "")


def threshold_rows(test: Evaluation) -> Rows:
    head = ["threshold", "sensitivity", "specificity", "PPV", "NPV"]
    return [head] + [
        [f"{t.threshold:g}", *map(with_interval, (t.sensitivity, t.specificity, t.ppv, t.npv))]
        for t in test.thresholds
    ]


def calibration_rows(test: Evaluation) -> Rows:
    return [["rows", "predicted", "observed"]] + [
        [f"{own.rows:,}", f"{own.predicted:.1%}", with_interval(own.observed, ".1%")]
        for own in test.calibration
    ]


def part_rows(kind: str, parts: Mapping[str, Evaluation]) -> Rows:
    """A row for each site or fold, and one for their mean and standard deviation."""
    wanted = [name for name in FIGURES if name != "balanced_accuracy"]
    values = {name: [getattr(part, name) for part in parts.values()] for name in wanted}
    known = {name: [v for v in own if v is not None] for name, own in values.items()}
    shown = [name for name in wanted if known[name]]
    rows = [[kind, "rows", *(FIGURES[name][0] for name in shown)]]
    for part, test in parts.items():
        rows.append([part, f"{test.rows:,}", *(figure_text(test, name) for name in shown)])
    spreads = [_spread(known[name], FIGURES[name][1]) for name in shown]
    return [*rows, ["mean ± SD", "", *spreads]] if len(parts) > 1 else rows


def _spread(values: list[float], form: str) -> str:
    return f"{mean(values):{form}} ± {stdev(values):{form}}" if len(values) > 1 else ABSENT
