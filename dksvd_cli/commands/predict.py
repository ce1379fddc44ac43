import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dksvd.classifier import softmax
from dksvd.data.columns import column_texts, need_column
from dksvd.data.files import stream_table
from dksvd.data.predictions import write_predictions
from dksvd.data.table import name_key
from dksvd.model import load_model
from dksvd_cli import options
from dksvd_cli.output import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--out", type=Path, required=True, metavar="CSV")
    parser.add_argument(
        "--id", action="append", default=[], metavar="COLUMN", help="a column to copy to the output"
    )
    options.add_reading_options(parser)


def run(args: argparse.Namespace) -> None:
    options.require_writable(args.out, [args.model, args.file])
    model, rows = load_model(args.model), 0
    classes, reading = np.array(model.encoding.classes), options.reading_for(model.missing, args)
    features = set(map(name_key, model.encoding.columns.numbers))
    as_written = [name for name in args.id if name_key(name) not in features]

    def blocks() -> Iterator[list[np.ndarray]]:
        nonlocal rows
        for table in stream_table(args.file, reading, as_written):
            logits = model.logits(table)
            ids = [column_texts(table, need_column(table, name, "--id")) for name in args.id]
            copied = [np.array([*texts.values, ""], object)[texts.codes] for texts in ids]
            yield [*copied, classes[logits.argmax(axis=1)], *softmax(logits).T]
            rows += len(table)

    header = [*args.id, "prediction", *(f"probability_{name}" for name in classes)]
    write_predictions(args.out, header, blocks())
    show(args.json, {"rows": rows, "out": str(args.out)}, [f"Wrote {rows:,} rows to {args.out}."])
