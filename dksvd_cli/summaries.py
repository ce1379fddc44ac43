"""How results are put, in words and in JSON."""

from argparse import Namespace
from collections.abc import Mapping
from typing import TYPE_CHECKING

from dksvd.models.metrics import Evaluation
from dksvd.pipeline.run_record import RunRecord
from dksvd.report.figures import (
    ABSENT,
    FIGURES,
    calibration_rows,
    figure_text,
    part_rows,
    recall_text,
    scored_rows,
    threshold_rows,
)
from dksvd.report.text import counted
from dksvd_cli.output import show, table_lines

if TYPE_CHECKING:
    from coordinator.conductor import Outcome
    from dksvd.pipeline.model import Model

_MAX_CLASSES_SHOWN = 12
_FEW_TEST_ROWS = 200  # an accuracy on fewer is uncertain by over five points


def evaluation_lines(figures: Evaluation, in_full: bool = False) -> list[str]:
    """in_full adds the tables of thresholds and of calibration."""
    classes = list(figures.recall)
    named = [name for name in FIGURES if name != "auroc" or len(classes) == 2]
    rows = [[FIGURES[name][0], figure_text(figures, name)] for name in named]
    lines = [
        f"On {scored_rows(figures)}: error {figures.error:.2%}.",
        f"Always naming the commonest class would err on {1 - figures.commonest_share:.1%}.",
        "",
        *table_lines([["figure", "value (95% interval)"], *rows]),
        "",
        *_class_lines(figures),
    ]
    of_what = repr(classes[1]) if len(classes) == 2 else "the predicted class"
    tables = {
        f"Predicting {of_what} where its probability is above a threshold:": (
            in_full and figures.thresholds and threshold_rows(figures)
        ),
        f"Calibration of the probability of {of_what}:": (
            in_full and figures.calibration and calibration_rows(figures)
        ),
        "By fold:": figures.folds and part_rows("fold", figures.folds),
        "By site:": figures.sites and part_rows("site", figures.sites),
    }
    for title, table in tables.items():
        lines += ["", title, *table_lines(table)] if table else []
    if figures.noise:
        lines += [
            "",
            f"Each count carried noise of ±{figures.noise:.1f}, which the intervals allow for. "
            f"{ABSENT} marks a figure with too few rows to stand out from it.",
        ]
    return lines


def _class_lines(figures: Evaluation) -> list[str]:
    if len(figures.recall) > _MAX_CLASSES_SHOWN:
        recalls = {name: ABSENT if r is None else f"{r:.1%}" for name, r in figures.recall.items()}
        each = ", ".join(f"{name} {recall}" for name, recall in recalls.items())
        return [f"Recall: {each}.", "The confusion matrix is in --json and the report."]
    by_class = zip(figures.recall, figures.confusion, strict=True)
    rows = [[name, recall_text(figures, name), *row] for name, row in by_class]
    return table_lines([["class", "recall", *(f"as {name}" for name in figures.recall)], *rows])


def _comparison_lines(comparison: Mapping[str, Mapping[str, float | None]]) -> list[str]:
    forms = {"error": ("error", ".2%")} | FIGURES
    shown = [name for name, value in comparison["alone"].items() if value is not None]
    rows = [
        [how, *(format(figures[name], forms[name][1]) for name in shown)]
        for how, figures in comparison.items()
    ]
    return [
        "On the same test rows, counted without noise, beside models that had no protection:",
        *table_lines([["trained", *(forms[name][0] for name in shown)], *rows]),
        "The line for 'alone' is the mean over the sites' own models.",
        "",
    ]


def show_training(
    args: Namespace,
    result: "Model | Outcome",
    run: RunRecord | float,
    comparison: Mapping[str, Mapping[str, float | None]] | None = None,
) -> None:
    """run is a federation's record, or the seconds that one site took."""
    out, notes, evaluation = args.out, result.notes, result.evaluation
    fields: dict[str, object] = {
        "model": out and str(out),
        "notes": notes,
        "evaluation": evaluation and evaluation.model_dump(),
    }
    lines = [note for note in notes if args.verbose or note not in result.details]
    lines += [""] * bool(lines)
    if evaluation:
        lines += [*evaluation_lines(evaluation), ""]
        if evaluation.rows < _FEW_TEST_ROWS and not evaluation.cross_validated:
            lines += ["So few test rows give rough figures. --folds 5 scores every row.", ""]
    if comparison:
        fields["comparison"] = {how: figures["error"] for how, figures in comparison.items()}
        fields["comparison_figures"] = comparison
        lines += _comparison_lines(comparison)
    if isinstance(run, RunRecord):
        fields |= run.model_dump(exclude={"edges", "tree"}) | {"bytes_sent": run.bytes_sent}
        lines += [f"{site} dropped out at step {step}." for site, step in run.dropped.items()]
        traffic = (
            f", with {run.rounds:,} exchanges in sequence and {run.bytes_sent / 1e6:,.1f} MB sent"
        )
        took = f"{counted(len(run.sites), 'site')} trained in {run.train_seconds:.1f} s"
        lines.append(f"{took}{traffic * args.verbose}.")
    else:
        fields["train_seconds"] = run
        lines.append(f"Trained in {run:.1f} s.")
    lines.append(f"The model is in {out}." if out else "The model is at each site: model.dksvd.")
    show(args.json, fields, lines)
