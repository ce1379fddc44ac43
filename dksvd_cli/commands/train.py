import argparse
from pathlib import Path

from coordinator.journal import Journal
from coordinator.training import train
from dksvd_cli import options
from dksvd_cli.out_files import MODEL, require_writable
from dksvd_cli.output import progress_bar, say
from dksvd_cli.summaries import show_training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR/coordinator")
    parser.add_argument(
        "--out", type=Path, metavar="MODEL", help="without it, the model stays at the sites"
    )
    parser.add_argument("--resume", action="store_true", help="go on with the unfinished run")
    options.add_wait_option(parser)
    options.add_verbose_option(parser)
    options.add_job_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.out:
        require_writable(args.out, MODEL)
    try:
        with progress_bar() as on_progress:
            outcome = train(
                args.folder,
                resume=args.resume,
                model_copy=args.out is not None,
                out=args.out,
                wait=args.wait,
                on_progress=on_progress,
                tell=say,
                **options.job_settings(args),
            )
    except KeyboardInterrupt:
        if Journal.unfinished(args.folder):
            say("The run is kept. To go on with it, add --resume to the same command.")
        raise
    show_training(args, outcome, outcome.run)
