import argparse
from pathlib import Path

from coordinator.studies import Sites, describe
from dksvd.base.errors import DksvdError
from dksvd.base.storage import write_atomically
from dksvd.pipeline.studies import make_any_job
from dksvd.report.cohort import cohort_csv, cohort_page, cohort_rows, legend, remarks
from dksvd_cli import options
from dksvd_cli.out_files import COHORT, require_writable
from dksvd_cli.output import progress_bar, say, show, table_lines
from dksvd_cli.site_files import OWN_CODES, read_sites

_WRITERS = {
    ".html": cohort_page,
    ".csv": lambda cohort, name: cohort_csv(cohort),
    ".json": lambda cohort, name: cohort.model_dump_json(indent=1),
}
_MAX_CLASSES_SHOWN = 8  # more do not fit across a terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    words = "a file, folder or database URL for each site; or DIR/coordinator"
    parser.add_argument("files", nargs="+", metavar="FILE", help=words)
    parser.add_argument("--out", type=Path, help=f"a file ending in {', '.join(_WRITERS)}")
    options.add_study_options(parser, "ignore", "categorical", "levels", "keep", "classes")
    options.add_reading_options(parser)
    parser.epilog = OWN_CODES


def run(args: argparse.Namespace) -> None:
    settings, out = options.job_settings(args), args.out
    job = make_any_job(method="describe", **settings)
    if out:
        if out.suffix.lower() not in _WRITERS:
            raise DksvdError(f"--out {out} must end in one of {', '.join(_WRITERS)}")
        require_writable(out, COHORT, args.files)
    sites: Sites = args.files[0]
    if len(args.files) > 1 or not options.is_member_folder(args.files[0], args):
        sites = read_sites(args, job)
    with progress_bar() as on_progress:
        cohort = describe(sites, wait=args.wait, on_progress=on_progress, tell=say, **settings)
    rows, lines = cohort_rows(cohort), [*legend(cohort), *remarks(cohort)]
    if len(cohort.classes) > _MAX_CLASSES_SHOWN:
        rows, lines = [row[:2] for row in rows], [*lines, "--out and --json have each class."]
    if out:
        write_atomically(out, _WRITERS[out.suffix.lower()](cohort, out.stem))
        lines.append(f"The table is in {out}.")
    show(args.json, cohort.model_dump(), [*table_lines(rows), "", *lines])
