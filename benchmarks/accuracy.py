"""Test error of ten sites, beside three classifiers trained on the pooled rows; and canaries."""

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
from benchmarks.measuring import Rows, Setup
from dksvd.audit.canaries import canary_test
from dksvd.data.partition import partition
from dksvd.files.frames import as_table
from dksvd.methods import make_job
from dksvd.simulation.federation import simulate

SITES, FOLDS, BINS, SEEDS = 10, 5, 10, 3
_OUR_HEADS = "ten sites", "log-loss", "calibration error"


@dataclass(frozen=True)
class Case:
    data: str
    pixels: bool = False  # the peers do better on pixels that are not standardised
    scheme: str = "iid"
    settings: dict[str, Any] = field(default_factory=dict)


_TABLES = {
    "usps": Case("usps", pixels=True),
    **{name: Case(name) for name in ("isolet", "satimage", "pendigits", "heart", "wine-quality")},
}
_LARGE = {
    "MNIST, 28×28": Case("mnist"),
    "Fashion-MNIST, 28×28": Case("fashion"),
    "MNIST-256": Case("mnist256"),
    "the same, two label shards a site": Case("mnist256", scheme="shards"),
    "the same, `--method ksvd`": Case("mnist256", settings={"method": "ksvd"}),
    "the same, `--epsilon 3`": Case("mnist256", settings={"epsilon": 3}),
}
_CANARY_ROWS = {
    "usps": ("usps", 7291),
    "usps, odd against even": ("usps", 3000),
    "isolet": ("isolet", 1248),
    "isolet, odd against even": ("isolet", 1248),
    "MNIST-256": ("mnist256", 10_000),
    "MNIST, 28×28": ("mnist", 3000),
}
_CANARY_JOBS: dict[str, dict[str, Any]] = {
    **{f"`{method}`": {"method": method} for method in ("refined", "dksvd", "ksvd")},
    "`refined`, `--protection none`": {"method": "refined", "protection": "none"},
}


def trials(case: Case, folder: Path) -> Iterator[Split]:
    """The data's own split for each seed, or a new cross-validation for each."""
    if case.data in SPLIT:
        yield from [SPLIT[case.data](folder)] * SEEDS
        return
    x, y = UNSPLIT[case.data](folder)
    folds = RepeatedStratifiedKFold(n_splits=FOLDS, n_repeats=SEEDS, random_state=0)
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


def _our_cells(case: Case, splits: list[Split]) -> tuple[str, ...]:
    error, loss, gap = np.mean([ours(case, split, n) for n, split in enumerate(splits)], axis=0)
    return f"{error:.2%}", f"{loss:.3f}", f"{gap:.1%}"


def tables(setup: Setup) -> Rows:
    warnings.simplefilter("ignore", ConvergenceWarning)
    yield "data", *_OUR_HEADS, "linear SVM", "RBF SVM", "MLP"
    for name, case in _TABLES.items():
        splits = list(trials(case, setup.data))
        distinct = splits[:1] if case.data in SPLIT else splits
        errors = np.mean([peers(case, split, n) for n, split in enumerate(distinct)], axis=0)
        yield name, *_our_cells(case, splits), *(f"{error:.2%}" for error in errors)


def large_data(setup: Setup) -> Rows:
    yield "data", *_OUR_HEADS
    for name, case in _LARGE.items():
        yield name, *_our_cells(case, list(trials(case, setup.data)))


def canary_auc(x: Any, y: np.ndarray, **settings: Any) -> float:
    sites, job = {"site": (as_table(x, y), None)}, make_job(**settings)
    result = canary_test(sites, job, y)
    assert result is not None
    return result.auc


def canaries(setup: Setup) -> Rows:
    yield "data", "rows", *_CANARY_JOBS
    for name, (data, rows) in _CANARY_ROWS.items():
        x, y = (part[:rows] for part in SPLIT[data](setup.data)[:2])
        y = y % 2 if name.endswith("odd against even") else y
        aucs = [
            np.mean([canary_auc(x, y, seed=seed, **settings) for seed in range(SEEDS)])
            for settings in _CANARY_JOBS.values()
        ]
        yield name, f"{len(y):,}", *(f"{auc:.2f}" for auc in aucs)
