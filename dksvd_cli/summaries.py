"""How results are put, in words and in JSON."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from dksvd.models.metrics import Evaluation
from dksvd.pipeline.run_record import RunRecord
from dksvd_cli.output import show, table_lines

_MAX_CLASSES_SHOWN = 12


def evaluation_lines(figures: Evaluation) -> list[str]:
    low, high = figures.accuracy_interval
    balanced, auroc = "unknown, as a class has too few test rows", ""
    if figures.balanced_accuracy is not None:
        balanced = f"{figures.balanced_accuracy:.2%}"
    if figures.auroc is not None and figures.auroc_interval:
        auroc = ", AUROC {:.3f} ({:.2f} to {:.2f})".format(figures.auroc, *figures.auroc_interval)
    noise = f" Each count carries noise of ±{figures.noise:.1f}." if figures.noise else ""
    lines = [
        f"On {figures.rows:,} test rows: error {figures.error:.2%}, "
        f"accuracy {figures.accuracy:.2%} (95% interval {low:.1%} to {high:.1%}), "
        f"balanced accuracy {balanced}{auroc}.{noise}"
    ]
    recalls = {name: "-" if r is None else f"{r:.1%}" for name, r in figures.recall.items()}
    if len(recalls) > _MAX_CLASSES_SHOWN:
        each = ", ".join(f"{name} {recall}" for name, recall in recalls.items())
        return [*lines, f"Recall: {each}.", "The confusion matrix is in --json and the report."]
    rows = [[*pair, *row] for pair, row in zip(recalls.items(), figures.confusion, strict=True)]
    return [*lines, "", *table_lines([["class", "recall", *(f"as {c}" for c in recalls)], *rows])]


def show_training(
    as_json: bool,
    out: Path | None,
    notes: Sequence[str],
    evaluation: Evaluation | None,
    run: RunRecord | float,
    comparison: Mapping[str, float] | None = None,
) -> None:
    """run is a federation's record, or the seconds that one site took."""
    fields: dict[str, object] = {
        "model": out and str(out),
        "notes": notes,
        "evaluation": evaluation and evaluation.model_dump(),
    }
    lines = [*notes, *(evaluation_lines(evaluation) if evaluation else []), ""]
    if comparison:
        fields["comparison"] = comparison
        lines.append("Error " + ", ".join(f"{how} {e:.2%}" for how, e in comparison.items()) + ".")
    if isinstance(run, RunRecord):
        fields |= run.model_dump(exclude={"edges", "tree"}) | {"bytes_sent": run.bytes_sent}
        lines += [f"{site} dropped out at step {step}." for site, step in run.dropped.items()]
        lines.append(
            f"{len(run.sites)} sites trained in {run.train_seconds:.1f} s, with {run.rounds:,} "
            f"exchanges in sequence and {run.bytes_sent / 1e6:,.1f} MB sent."
        )
    else:
        fields["train_seconds"] = run
        lines.append(f"Trained in {run:.1f} s.")
    lines.append(f"The model is in {out}." if out else "The model is at each site: model.dksvd.")
    show(as_json, fields, lines)
