import argparse
from pathlib import Path

from dksvd.base.errors import DksvdError
from dksvd.methods import make_job
from dksvd.pipeline.warm_up import warm_up
from dksvd.simulation.comparison import compare_figures
from dksvd.simulation.federation import LocalFederation
from dksvd_cli import options
from dksvd_cli.cluster import local_daemons
from dksvd_cli.out_files import MODEL, require_writable
from dksvd_cli.output import progress_bar, say
from dksvd_cli.site_files import add_site_file_options, common_codes, load_sites
from dksvd_cli.summaries import show_training
from site_server.policy import POLICY, Policy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="MODEL")
    parser.add_argument("--in-process", action="store_true", help="skip the daemons")
    parser.add_argument("--compare", action="store_true", help="also train alone, and pooled")
    options.add_verbose_option(parser)
    add_site_file_options(parser)


def _tell(site: str, notice: str) -> None:
    say(f"{site}: {notice}")


def run(args: argparse.Namespace) -> None:
    job = make_job(**options.job_settings(args))
    if args.compare and job.cross_validated:
        raise DksvdError("--compare needs test rows, which a cross-validation does not set aside")
    require_writable(args.out, MODEL, args.files)
    sites = load_sites(args, job)
    # Made for daemons too: it finds faults in the files at once, and may quote them.
    federation = LocalFederation(sites, job, _tell)
    if len(sites) < (least := Policy().least_sites):
        say(
            f"Real sites would refuse this job, as they need {least} to hide each one's sums. "
            f"To opt in, each owner sets least_sites = {len(sites)} in {POLICY}."
        )
    with progress_bar() as on_progress:
        if args.in_process:
            warm_up()
            model = federation.run(on_progress)
        else:
            with local_daemons(sites) as cluster:
                try:
                    model = cluster.train(wait=10, on_progress=on_progress, tell=say, **dict(job))
                finally:
                    for site, told in cluster.notices().items():
                        for notice in told:
                            _tell(site, notice)
        model.with_missing_codes(common_codes(args), next(iter(sites.values()))[0]).save(args.out)
        comparison = compare_figures(sites, model, on_progress) if args.compare else None
    if comparison == {}:
        say("There are no test rows to compare on: set --test-share.")
    assert model.run is not None
    show_training(args, model, model.run, comparison)
