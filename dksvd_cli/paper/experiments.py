"""Every run of section IV, fold by fold."""

import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from dksvd.simulation.federation import LocalFederation
from dksvd_cli.paper.distances import dictionaries, follow
from dksvd_cli.paper.fold import make_folds
from dksvd_cli.paper.results import Cost, Distances, Errors, Results, Spread
from dksvd_cli.paper.setting import SPLITS, Setting

Tell = Callable[[str], None]


def run_experiments(x: np.ndarray, y: np.ndarray, setting: Setting, tell: Tell) -> Results:
    began = time.perf_counter()
    errors: dict[str, dict[str, list[np.ndarray]]] = {split: defaultdict(list) for split in SPLITS}
    to_centralised, between_sites = [], []
    for fold in make_folds(x, y, setting):
        place = f"Fold {fold.number + 1} of {setting.folds}"
        job, cloud_job = setting.job(fold.number), setting.cloud_job(fold.number)
        tell(f"{place}: centralised D-KSVD and the linear SVM")
        centralised = LocalFederation(fold.sites(1), job)
        path = list(dictionaries(centralised))
        centralised_errors, svm_errors = fold.site_errors(centralised), fold.svm_errors()

        for split, found in errors.items():
            tell(f"{place}: cloud D-KSVD, local D-KSVD and cloud K-SVD on the {split} split")
            sites = fold.sites(setting.sites, split)
            cloud = LocalFederation(sites, cloud_job)
            if split == "balanced":
                far, apart = follow(cloud, path)
                to_centralised.append(far)
                between_sites.append(apart)
            else:
                cloud.run()
            # As in the paper, it gets as many iterations as D-KSVD has with its warm-up.
            per_class = LocalFederation(
                sites, setting.cloud_job(fold.number, method="ksvd", first_classifier="federated")
            )
            per_class.run()
            found["centralised D-KSVD"].append(centralised_errors)
            found["cloud D-KSVD"].append(fold.site_errors(cloud))
            found["local D-KSVD"].append(fold.local_errors(sites, job))
            found["cloud K-SVD"].append(fold.site_errors(per_class))
            found["linear SVM"].append(svm_errors)

    tell("Exact sums against gossip with derived rounds")
    costs = {
        "block, exact": _cost(x, y, setting),
        "block, gossip": _cost(x, y, setting, consensus="gossip"),
    }
    return Results(
        setting=setting,
        rows=len(y[: setting.rows]),
        errors={
            split: {method: Errors.of(folds) for method, folds in found.items()}
            for split, found in errors.items()
        },
        distances=Distances(
            iterations=range(-setting.warmup, setting.iterations + 1),
            to_centralised=Spread.of(to_centralised),
            between_sites=Spread.of(between_sites),
        ),
        costs=costs,
        seconds=time.perf_counter() - began,
    )


def with_per_atom(x: np.ndarray, y: np.ndarray, results: Results) -> Results:
    """Its sums are exact, since each round of gossip would take as long as they do in all."""
    cost = _cost(x, y, results.setting, schedule="per-atom")
    return results.replace(costs=results.costs | {"per-atom, exact": cost})


def _cost(x: np.ndarray, y: np.ndarray, setting: Setting, **changes: str) -> Cost:
    fold = next(make_folds(x, y, setting))
    return fold.cost(fold.sites(setting.sites), setting.job(fold.number, **changes))
