"""Whether the test figures and their intervals are right, and the heart study."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import datasets, mixed
from benchmarks.measuring import Rows, Setup
from coordinator import simulate
from dksvd.engine.site import Site
from dksvd.files.frames import as_table
from dksvd.methods import make_job
from dksvd.models.drift import DriftWarning
from dksvd.models.metrics import Evaluation
from dksvd.pipeline.model import make_model
from dksvd.report.figures import FIGURES, part_rows
from dksvd.simulation.federation import LocalFederation

SITES, RUNS, TEST_ROWS, MAX_TRAINING_ROWS, EPSILON, TOLERANCE = 4, 200, 900, 8000, 3, 0.015
SPLITS, FLAMBY_SEED, FLAMBY_TRAINING_SHARE = 30, 43, 0.66
HEART_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal disease"


def intervals(setup: Setup) -> Rows:
    """How often each interval holds the figure of the whole population of test rows."""
    near = ("auroc", "log_loss")
    yield (
        *("data", "protection"),
        *(title for title, _ in FIGURES.values()),
        *(f"{FIGURES[name][0]} within {TOLERANCE}" for name in near),
    )
    for name, fold in _populations(setup.data):
        for epsilon in None, EPSILON:
            runs = list(_test_runs(fold, epsilon))
            covered = [
                [
                    own.low <= getattr(truth, figure) <= own.high
                    for found, _, truth in runs
                    if (own := found and found.estimate(figure))
                ]
                for figure in FIGURES
            ]
            close = [
                [
                    abs(value - getattr(exact, figure)) <= TOLERANCE
                    for found, exact, _ in runs
                    if (value := found and getattr(found, figure)) is not None
                ]
                for figure in near
            ]
            yield name, f"ε = {epsilon}" if epsilon else "default", *map(_share, covered + close)


def _share(outcomes: list[bool]) -> str:
    given = f" of {len(outcomes)}" if len(outcomes) < RUNS else ""
    return f"{np.mean(outcomes):.1%}{given}" if outcomes else "–"


def _populations(folder: Path) -> Iterator[tuple[str, mixed.Fold]]:
    for name in "adult", "credit", "annthyroid":
        yield name, next(mixed.folds(name, folder))
    x, y, x_test, y_test = datasets.SPLIT["satimage"](folder)
    yield "satimage", mixed.Fold(pd.DataFrame(x), y, pd.DataFrame(x_test), y_test)


def _test_runs(fold: mixed.Fold, epsilon: float | None) -> Iterator[tuple[Any, Any, Any]]:
    """The reported figures, the exact ones of the same rows, and those of the population.

    The model is trained once. Each run repeats the training's last step on newly drawn test rows.
    """
    warnings.simplefilter("ignore", DriftWarning)
    rows = as_table(fold.x_train[:MAX_TRAINING_ROWS], fold.y_train[:MAX_TRAINING_ROWS])
    population, random = as_table(fold.x_test, fold.y_test), np.random.default_rng(0)
    job = make_job(epsilon=epsilon, classes=np.unique(fold.y_train).tolist())
    tables = {f"s{n}": (rows.take(slice(n, None, SITES)), population) for n in range(SITES)}
    federation = LocalFederation(tables, job)
    while federation.first.stage.name != "evaluation":
        federation.step()
    model = make_model(job, before := federation.first.state)
    truth = model.evaluate(population)[0]
    for _ in range(RUNS):
        test = population.take(random.integers(len(population), size=TEST_ROWS))
        for n, (name, trainer) in enumerate(federation.trainers.items()):
            trainer.site = Site(job, tables[name][0], test.take(slice(n, None, SITES)), SITES, name)
            trainer.aggregator.secret = random.bytes(32)
            trainer.restore(before)
        federation.step()
        yield federation.first.state.get(Evaluation), model.evaluate(test)[0], truth


def _hospitals(folder: Path) -> dict[str, pd.DataFrame]:
    files, names = sorted((folder / "heart").glob("processed.*.data")), HEART_COLUMNS.split()
    frames = {f.name.split(".")[1]: pd.read_csv(f, names=names, na_values="?") for f in files}
    return {name: own.assign(disease=own.disease.clip(upper=1)) for name, own in frames.items()}


def heart_sites(setup: Setup) -> Rows:
    """The job of docs/heart.md."""
    sites = {n: own.replace({"chol": 0}, np.nan) for n, own in _hospitals(setup.data).items()}
    model = simulate(
        sites, label="disease", categorical="cp,restecg,slope,thal", leave_site_out=True
    )
    assert model.evaluation
    *each, spread = part_rows("hospital", model.evaluation.sites)
    yield from (*each, spread, part_rows("", {"all rows": model.evaluation})[1])


def heart_flamby(setup: Setup) -> Rows:
    """Accuracy on all hospitals' test rows together, in FLamby's Fed-Heart-Disease setting."""
    hospitals = _hospitals(setup.data).values()
    frames = [own.drop(columns=["slope", "ca", "thal"]).dropna() for own in hospitals]
    yield "splits", "federated, default protection", "pooled logistic regression"
    for name, seeds in {
        f"{SPLITS} random ones": range(SPLITS),
        "FLamby's own, 10 runs": [FLAMBY_SEED] * 10,
    }.items():
        accuracies = np.array([_accuracies(frames, seed) for seed in seeds])
        yield name, *(f"{own.mean():.1%} ± {own.std(ddof=1):.1%}" for own in accuracies.T)


def _accuracies(frames: list[pd.DataFrame], seed: int) -> tuple[float, float]:
    def split(frame: pd.DataFrame) -> list[pd.DataFrame]:
        classes = frame.disease if frame.disease.value_counts().min() > 2 else None
        sizes = {"train_size": FLAMBY_TRAINING_SHARE, "test_size": 1 - FLAMBY_TRAINING_SHARE}
        return train_test_split(frame, **sizes, random_state=seed, stratify=classes)

    training, tests = zip(*map(split, frames), strict=True)
    model = simulate(training, label="disease", categorical="cp,restecg", test_share=0)
    test, pooled = pd.concat(tests), pd.concat(training)
    x = pd.get_dummies(pd.concat([pooled, test]).drop(columns="disease"), columns=["cp", "restecg"])
    peer = make_pipeline(StandardScaler(), LogisticRegression()).fit(
        x[: len(pooled)], pooled.disease
    )
    return model.score(test, test.disease), peer.score(x[len(pooled) :], test.disease)
