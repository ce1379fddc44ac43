"""Test error of a federation of ten sites, beside three classifiers trained on the pooled rows.

python -m benchmarks.accuracy --data DIR [NAME ...]
"""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

from benchmarks.datasets import SPLIT, UNSPLIT, Split
from coordinator.simulation import simulate
from dksvd.data.partition import partition

SITES, FOLDS, BINS = 10, 5, 10


@dataclass(frozen=True)
class Case:
    data: str
    pixels: bool = False  # the peers do better on pixels that are not standardised
    scheme: str = "iid"
    settings: dict[str, Any] = field(default_factory=dict)


CASES = {
    "usps": Case("usps", pixels=True),
    **{name: Case(name) for name in ("isolet", "satimage", "pendigits", "heart", "wine-quality")},
    "mnist256": Case("mnist256", pixels=True),
    "mnist256-shards": Case("mnist256", pixels=True, scheme="shards"),
    "mnist256-private": Case("mnist256", pixels=True, settings={"epsilon": 3}),
    "mnist256-ksvd": Case("mnist256", pixels=True, settings={"method": "ksvd"}),
    "paper": Case(
        "paper",
        pixels=True,
        settings={"method": "dksvd", "atoms": 500, "sparsity": 10, "warmup": 10, "iterations": 50},
    ),
    "mnist": Case("mnist", pixels=True),
    "mnist-private": Case("mnist", pixels=True, settings={"epsilon": 3}),
    "fashion": Case("fashion", pixels=True),
}


def trials(case: Case, folder: Path, seeds: int) -> Iterator[Split]:
    """The data's own split for each seed, or a new cross-validation for each."""
    if case.data in SPLIT:
        yield from [SPLIT[case.data](folder)] * seeds
        return
    x, y = UNSPLIT[case.data](folder)
    folds = RepeatedStratifiedKFold(n_splits=FOLDS, n_repeats=seeds, random_state=0)
    for train, test in folds.split(x, y):
        yield Split(x[train], y[train], x[test], y[test])


def ours(case: Case, split: Split, seed: int) -> tuple[float, float, float]:
    """Error, log-loss, and expected calibration error of the most likely class."""
    shares = partition(split.y_train, SITES, case.scheme, seed)
    sites = [(split.x_train[rows], split.y_train[rows]) for rows in shares]
    model = simulate(sites, seed=seed, **case.settings)
    chances, truth = model.predict_proba(split.x_test), split.y_test[:, None] == model.classes
    right, sure = truth[np.arange(len(truth)), chances.argmax(axis=1)], chances.max(axis=1)
    # The floor keeps the loss finite for a class that was too rare to learn.
    loss = -np.log(np.maximum((chances * truth).sum(axis=1), 1e-6)).mean()
    gaps = np.bincount((sure * BINS).astype(int).clip(max=BINS - 1), sure - right)
    return 1 - right.mean(), loss, np.abs(gaps).sum() / len(right)


def peers(case: Case, split: Split, seed: int) -> list[float]:
    train, test = (x.reshape(len(x), -1).astype(float) for x in (split.x_train, split.x_test))
    scaler = StandardScaler(with_mean=not case.pixels, with_std=not case.pixels)
    if case.pixels:
        train, test = train / train.max(), test / train.max()
    errors = []
    for peer in LinearSVC(), SVC(C=10), MLPClassifier(random_state=seed):
        pipeline = make_pipeline(SimpleImputer(), scaler, peer).fit(train, split.y_train)
        errors.append(1 - pipeline.score(test, split.y_test))
    return errors


def table_row(name: str, folder: Path, seeds: int, most_peer_rows: int) -> str:
    case = CASES[name]
    splits = list(trials(case, folder, seeds))
    error, loss, gap = np.mean([ours(case, split, n) for n, split in enumerate(splits)], axis=0)
    pooled = ["–"] * 3
    if len(splits[0].y_train) <= most_peer_rows:
        distinct = splits[:1] if case.data in SPLIT else splits
        errors = np.mean([peers(case, split, n) for n, split in enumerate(distinct)], axis=0)
        pooled = [f"{peer:.2%}" for peer in errors]
    return f"| {name} | {error:.2%} | {' | '.join(pooled)} | {loss:.3f} | {gap:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)}")
    parser.add_argument("--data", type=Path, required=True, help="see benchmarks/datasets.py")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--most-peer-rows", type=int, default=10**9, help="skip the peers on larger data"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"no such data: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore", ConvergenceWarning)
    print("| data | ten sites | linear SVM | RBF SVM | MLP | our log-loss | calibration error |")
    print("|---|---|---|---|---|---|---|")
    for name in options.names or CASES:
        print(table_row(name, options.data, options.seeds, options.most_peer_rows), flush=True)


if __name__ == "__main__":
    main()
