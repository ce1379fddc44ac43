import argparse
import time
from pathlib import Path

from dksvd.methods import make_job
from dksvd.pipeline.warm_up import warm_up
from dksvd.simulation.federation import fit
from dksvd_cli import options
from dksvd_cli.out_files import MODEL, require_writable
from dksvd_cli.output import progress_bar
from dksvd_cli.site_files import warn_of_unused_renames
from dksvd_cli.summaries import show_training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=options.DATA)
    parser.add_argument("--out", type=Path, required=True, metavar="MODEL")
    parser.add_argument("--test", metavar="FILE", help="test rows, in place of a share")
    options.add_verbose_option(parser)
    options.add_job_options(parser)
    options.add_reading_options(parser)
    parser.epilog = "Nothing leaves this machine, so here --protection is none unless you set it."


def run(args: argparse.Namespace) -> None:
    settings, reading = options.job_settings(args), options.reading_of(args)
    job = make_job(**{"protection": "default" if "epsilon" in settings else "none"} | settings)
    require_writable(args.out, MODEL, [args.file, args.test or args.file])
    table, test = options.read_site(args.file, args.test, reading)
    warn_of_unused_renames(job, [(table, test)])
    warm_up()
    began = time.perf_counter()
    with progress_bar() as on_progress:
        model = fit(table, job, test, on_progress)
    seconds = time.perf_counter() - began
    model.with_missing_codes(reading.missing, table).save(args.out)
    show_training(args, model, seconds)
