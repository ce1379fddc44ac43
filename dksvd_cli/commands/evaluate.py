import argparse
from pathlib import Path
from typing import Any

from dksvd.base.errors import DksvdError
from dksvd.files.tables import read_table
from dksvd.pipeline.model import Model, load_model
from dksvd_cli import options
from dksvd_cli.output import progress_bar, say, show
from dksvd_cli.summaries import evaluation_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("file", metavar="FILE", help=f"{options.DATA}; or DIR/coordinator")
    options.add_study_options(parser)
    options.add_reading_options(parser)
    parser.epilog = (
        "The label is as in training unless you set it. A FILE takes no other job option."
    )


def run(args: argparse.Namespace) -> None:
    model = load_model(args.model)
    settings = options.job_settings(args)
    if options.is_member_folder(args.file, args):
        return _across_sites(model, args, settings)
    if others := settings.keys() - {"label"}:
        flag = "--" + min(others).replace("_", "-")
        raise DksvdError(f"{flag} is for running sites, and {args.file} is no coordinator's folder")
    table = read_table(args.file, options.reading_for(model, args), "test")
    figures, unlabelled, unknown = model.evaluate(table, settings.get("label"))
    drift = model.drift(table)
    lines = [*evaluation_lines(figures, in_full=True), *drift.lines()]
    if unlabelled:
        lines.append(f"{unlabelled:,} rows have no label and are not counted.")
    if unknown:
        lines.append(f"{unknown:,} rows are of classes that the model lacks, and count as errors.")
    counts = {"unlabelled_rows": unlabelled, "unknown_class_rows": unknown, **drift.counts()}
    show(args.json, figures.model_dump() | counts, lines)


def _across_sites(model: Model, args: argparse.Namespace, settings: dict[str, Any]) -> None:
    from coordinator.studies import evaluate  # gRPC takes a while to load

    with progress_bar() as on_progress:
        outcome = evaluate(
            model, args.file, wait=args.wait, on_progress=on_progress, tell=say, **settings
        )
    assert outcome.evaluation
    lines = [*evaluation_lines(outcome.evaluation, in_full=True), *outcome.notes]
    show(args.json, outcome.evaluation.model_dump() | {"notes": outcome.notes}, lines)
