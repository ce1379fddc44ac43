import argparse
from pathlib import Path

from dksvd.files.tables import read_table
from dksvd.pipeline.model import load_model
from dksvd_cli import options
from dksvd_cli.output import show
from dksvd_cli.summaries import evaluation_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("file", metavar="FILE", help=options.DATA)
    parser.add_argument("--label", help="the class column, if it is not named as in training")
    options.add_reading_options(parser)


def run(args: argparse.Namespace) -> None:
    model = load_model(args.model)
    table = read_table(args.file, options.reading_for(model, args), "test")
    figures, unlabelled, unknown = model.evaluate(table, args.label)
    drift = model.drift(table)
    lines = [*evaluation_lines(figures, in_full=True), *drift.lines()]
    if unlabelled:
        lines.append(f"{unlabelled:,} rows have no label and are not counted.")
    if unknown:
        lines.append(f"{unknown:,} rows are of classes that the model lacks, and count as errors.")
    counts = {"unlabelled_rows": unlabelled, "unknown_class_rows": unknown, **drift.counts()}
    show(args.json, figures.model_dump() | counts, lines)
