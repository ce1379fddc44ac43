import argparse
from pathlib import Path

from dksvd.base.errors import DksvdError
from dksvd.base.storage import write_atomically
from dksvd_cli.out_files import RESULTS, require_writable
from dksvd_cli.output import say, show
from dksvd_cli.paper.setting import FULL, QUICK


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, metavar="FILE", help="Keras's mnist.npz (default: fetch from OpenML)"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--quick",
        action="store_true",
        help=f"one fold of {QUICK.rows:,} rows, and {QUICK.iterations} iterations",
    )
    parser.add_argument(
        "--per-atom", action="store_true", help="also run one fold on the paper's schedule"
    )


def run(args: argparse.Namespace) -> None:
    from dksvd.pipeline.warm_up import warm_up
    from dksvd_cli.paper.digits import fetch_digits, read_digits
    from dksvd_cli.paper.experiments import run_experiments, with_per_atom
    from dksvd_cli.paper.plots import draw_figure

    if args.out.is_file():
        raise DksvdError(f"--out {args.out} is a file: give a folder's name")
    args.out.mkdir(parents=True, exist_ok=True)
    numbers = args.out / "results.json"
    require_writable(numbers, RESULTS)
    if args.data is None:
        say("Fetching MNIST from OpenML")
    x, y = read_digits(args.data) if args.data else fetch_digits()

    warm_up()
    results = run_experiments(x, y, QUICK if args.quick else FULL, say)
    write_atomically(numbers, results.model_dump_json(indent=1))
    plots = draw_figure(results, args.out)
    if args.per_atom:
        say("One fold on the per-atom schedule")
        results = with_per_atom(x, y, results)
        write_atomically(numbers, results.model_dump_json(indent=1))
    names = ", ".join(path.name for path in [*plots, numbers])
    show(args.json, results.model_dump(), [*results.lines(), "", f"In {args.out}: {names}."])
