import argparse
from pathlib import Path

from dksvd.base.storage import write_atomically
from dksvd.pipeline.model import load_model
from dksvd.report.page import render
from dksvd_cli.out_files import REPORT, require_format, require_writable
from dksvd_cli.output import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("--out", type=Path, required=True, metavar="HTML")


def run(args: argparse.Namespace) -> None:
    require_writable(args.out, REPORT, [args.model])
    require_format(args.out, ".html", ".htm")
    write_atomically(args.out, render(load_model(args.model), args.model.name))
    show(args.json, {"report": str(args.out)}, [f"The report is in {args.out}."])
