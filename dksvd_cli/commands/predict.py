import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.special import softmax

from dksvd.data.columns import column_texts, need_column
from dksvd.data.table import Table
from dksvd.files.image_folders import IMAGE_COLUMN
from dksvd.files.predictions import write_predictions
from dksvd.files.source import BLOCK_CELLS
from dksvd.files.tables import is_images, stream_table
from dksvd.models.decisions import decision_rule
from dksvd.models.drift import Drift
from dksvd.pipeline.model import load_model
from dksvd.report.text import counted
from dksvd_cli import options
from dksvd_cli.out_files import PREDICTIONS, require_format, require_writable
from dksvd_cli.output import show

_REASONS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("file", metavar="FILE", help=options.DATA)
    parser.add_argument("--out", type=Path, required=True, metavar="CSV")
    parser.add_argument(
        "--id", action="append", default=[], metavar="COLUMN", help="a column to copy to the output"
    )
    parser.add_argument(
        "--threshold",
        metavar="[CLASS=]P",
        help="of two classes, predict this one (by default the second) above this probability",
    )
    parser.add_argument(
        "--explain", action="store_true", help="add the columns that moved each row most"
    )
    options.add_reading_options(parser)


def run(args: argparse.Namespace) -> None:
    require_writable(args.out, PREDICTIONS, [args.model, args.file])
    require_format(args.out, ".csv")
    model, rows = load_model(args.model), 0
    classes, reading = np.array(model.encoding.classes), options.reading_for(model, args)
    decide = decision_rule(model.encoding.classes, args.threshold)
    drift = Drift()
    if not args.id and is_images(args.file):  # or nothing would say which line is which image
        args.id = [IMAGE_COLUMN]

    def blocks() -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        nonlocal rows
        for table in _short(stream_table(args.file, reading), len(classes)):
            logits = model.logits(table)
            names = (need_column(table, name, "--id") for name in args.id)
            ids = [table.written.get(name) or column_texts(table, name) for name in names]
            copied = [np.array([*texts.values, ""], object)[texts.codes] for texts in ids]
            reasons = _reasons(model.contributions(table, args.threshold)) if args.explain else []
            yield [*copied, classes[decide(logits)], *reasons], softmax(logits, axis=1)
            rows += len(table)
            model.drift(table, drift)

    ranks = range(1, 1 + _REASONS * args.explain)
    explaining = [f"{word}_{rank}" for rank in ranks for word in ("reason", "log_odds")]
    header = [*args.id, "prediction", *explaining, *(f"probability_{name}" for name in classes)]
    write_predictions(args.out, header, blocks())
    lines = [f"Wrote {counted(rows, 'row')} to {args.out}.", *drift.lines()]
    show(args.json, {"rows": rows, "out": str(args.out), **drift.counts()}, lines)


def _reasons(contributions: dict[str, np.ndarray]) -> list[np.ndarray]:
    """For each rank, a column's name and its contribution. Both are empty if it has none."""
    names = np.array([*contributions, *[""] * _REASONS], object)
    sizes = np.pad([*contributions.values()], [(0, _REASONS), (0, 0)]).round(3)
    left, rows, cells = np.abs(sizes).T.copy(), np.arange(sizes.shape[1]), []
    for _ in range(_REASONS):
        places = left.argmax(axis=1)
        left[rows, places] = -1
        own = sizes[places, rows]
        values, which = np.unique(own, return_inverse=True)  # Few of them need to become text.
        texts = np.where(values, values.astype(str), "").astype(object)
        cells += [np.where(own, names[places], ""), texts[which]]
    return cells


def _short(tables: Iterator[Table], classes: int) -> Iterator[Table]:
    """With many classes, a block's output is far larger than its input."""
    step = 2 * BLOCK_CELLS // max(1, classes)
    for table in tables:
        yield from (table.take(slice(at, at + step)) for at in range(0, len(table), step))
