"""python -m benchmarks --data DIR [--write] [NAME ...]

Prints each table as Markdown. --write also puts it between its markers in docs/.
"""

import argparse
import os
import re
import sys
from pathlib import Path

from benchmarks import (
    accuracy,
    boosting,
    dictionaries,
    encoders,
    evidence,
    flower,
    mixed,
    operation,
    reading,
    training,
)
from benchmarks.measuring import Setup

TABLES = {
    table.__name__: table
    for table in (
        *(dictionaries.coding, dictionaries.learning),
        *(training.paper, training.images, training.prediction, training.epsilon),
        *(flower.flower, flower.flower_unlimited),
        *(accuracy.tables, accuracy.large_data, accuracy.canaries),
        *(evidence.intervals, evidence.heart_sites, evidence.heart_flamby),
        *(mixed.mixed_tables, mixed.support2, mixed.table_canaries, boosting.federated_xgboost),
        reading.reading,
        *(encoders.intents, encoders.photographs, encoders.encoding),
        *(operation.start_up, operation.sizes, operation.table_sizes, operation.federations),
        *(operation.latency, operation.faults),
    )
}


def _write(name: str, table: str) -> None:
    between = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in Path(__file__).parents[1].glob("docs/*.md"):
        text, found = between.subn(
            lambda marks: marks[1] + table + marks[2], page.read_text("utf-8")
        )
        if found:
            page.write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TABLES))
    parser.add_argument("--data", type=Path, required=True, help="see benchmarks/datasets.py")
    parser.add_argument("--flower-python", default=sys.executable, help="a Python that has flwr")
    parser.add_argument("--xgboost-python", default=sys.executable, help="one that has xgboost")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for name in args.names or TABLES:
        lines: list[str] = []
        for row in TABLES[name](Setup(args.data, args.flower_python, args.xgboost_python)):
            new = [f"| {' | '.join(map(str, row))} |"] + ["|---" * len(row) + "|"] * (not lines)
            print(*new, sep="\n", flush=True)
            lines += new
        print()
        if args.write:
            _write(name, "\n".join([*lines, ""]))


if __name__ == "__main__":
    main()
