import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from dksvd.data.table import table_from_arrays
from dksvd.engine.job import Job
from dksvd.simulation.comparison import compare
from dksvd_cli.cluster import local_daemons
from dksvd_cli.output import progress_bar, say, show, table_lines
from dksvd_cli.site_files import divide

_SITES = 4
# On digits, `auto` chooses `refined`.
_METHODS = {"refined": "refined (the default)", "dksvd": "dksvd (the paper's)"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The digits are Alpaydin and Kaynak's (UCI), as scikit-learn bundles them."


def run(args: argparse.Namespace) -> None:
    x, test_x, y, test_y = train_test_split(*load_digits(return_X_y=True), random_state=0)
    tables = table_from_arrays(x, y, "digits"), table_from_arrays(test_x, test_y, "digits")
    sites = divide(*tables, Job(), _SITES, "dirichlet")
    say(f"Starting {_SITES} daemons over mutual TLS, with uneven shares of {len(x):,} digits.")
    errors = {}
    with local_daemons(sites) as cluster:
        for method in _METHODS:
            with progress_bar(method) as on_progress:
                model = cluster.train(method=method, on_progress=on_progress, tell=say)
                errors[method] = compare(sites, model, on_progress)
    rows = [[_METHODS[m], *(f"{e:.1%}" for e in found.values())] for m, found in errors.items()]
    head = [f"error on {len(test_x)} test digits", "sites alone", "federated", "pooled"]
    closing = "Federated, no row left its site, and what did was masked and noisy."
    show(args.json, errors, [*table_lines([head, *rows]), "", closing])
