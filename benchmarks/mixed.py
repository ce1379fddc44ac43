"""Mixed tables at four sites, beside logistic regression and boosting on the pooled rows.

Each table is cut into five folds, and the first three are tested in turn. The other two were the
validation rows on which the defaults were chosen. Heart is small, so all its folds are tested.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from benchmarks import datasets
from benchmarks.accuracy import SEEDS, canary_auc
from benchmarks.measuring import Rows, Setup
from dksvd.simulation.federation import simulate

SITES, FOLDS, TESTED_FOLDS, HEART_REPEATS, EPSILON = 4, 5, 3, 3, 3
_MAX_PEER_CATEGORIES = 250  # scikit-learn's boosting takes no more
# These are known only after the outcome, or are other models' predictions of it.
_SUPPORT_LEFT_OUT = (
    "sno death slos d.time charges totcst totmcst avtisst sps aps surv2m surv6m prg2m prg6m dnr "
    "dnrday sfdm2 hday"
)
_HEART_NAMES = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal"
_HEART_LEVELS = {"cp": "1,2,3,4", "restecg": "0,1,2", "slope": "1,2,3", "thal": "3,6,7"}
# Columns of a clinical study's regression on support2: nearly complete, and none repeats another.
_STUDIED = "age sex dzgroup num.co scoma diabetes dementia ca meanbp hrt resp temp crea sod adlsc"
_Z_95, _METHODS = 1.96, ("auto", "logistic", "trees")

Labelled = tuple[pd.DataFrame, np.ndarray]


class Fold(NamedTuple):
    x_train: pd.DataFrame
    y_train: np.ndarray
    x_test: pd.DataFrame
    y_test: np.ndarray


class Figures(NamedTuple):
    auroc: float
    log_loss: float
    slope: float  # of the calibration
    risk: float  # the mean predicted, over the prevalence


def _read(folder: Path, name: str, **options: Any) -> pd.DataFrame:
    path = folder / "tables" / f"{name}.csv.gz"
    return pd.read_csv(path, na_values="?", skipinitialspace=True, low_memory=False, **options)


def _labelled(name: str, label: str, left_out: str, folder: Path) -> Labelled:
    frame = _read(folder, name).drop(columns=left_out.split())
    return frame, (~frame.pop(label).isin([0, "NO"])).to_numpy(int)


def _adult(folder: Path) -> Labelled:
    names = [f"x{number}" for number in range(15)]
    frame = pd.concat([_read(folder, f"adult-{part}", names=names) for part in ("train", "test")])
    return frame, frame.pop(names[-1]).str.startswith(">").to_numpy(int)


def _heart(folder: Path) -> Labelled:
    x, y = datasets.heart(folder)
    return pd.DataFrame(x, columns=_HEART_NAMES.split()), y


TABLES: dict[str, Callable[[Path], Labelled]] = {
    "adult": _adult,
    "credit": partial(_labelled, "credit", "default.payment.next.month", "ID"),
    "support2": partial(_labelled, "support2", "hospdead", _SUPPORT_LEFT_OUT),
    "diabetes130": partial(_labelled, "diabetes130", "readmitted", "encounter_id patient_nbr"),
    "annthyroid": partial(_labelled, "annthyroid", "y", ""),
    "heart": _heart,
}


def folds(name: str, folder: Path) -> Iterator[Fold]:
    x, y = TABLES[name](folder)
    cuts = RepeatedStratifiedKFold(n_splits=FOLDS, n_repeats=HEART_REPEATS, random_state=0)
    for train, test in [*cuts.split(x, y)][: None if name == "heart" else TESTED_FOLDS]:
        yield Fold(x.iloc[train], y[train], x.iloc[test], y[test])


def figures(y: np.ndarray, risks: np.ndarray) -> Figures:
    log_odds = logit(risks.clip(1e-9, 1 - 1e-9))[:, None]
    slope = LogisticRegression(C=np.inf).fit(log_odds, y).coef_.item()
    return Figures(roc_auc_score(y, risks), log_loss(y, risks), slope, risks.mean() / y.mean())


def train(x: pd.DataFrame, y: np.ndarray, **settings: Any) -> Any:
    return simulate([(x.iloc[at::SITES], y[at::SITES]) for at in range(SITES)], **settings)


def our_risks(fold: Fold, **settings: Any) -> np.ndarray:
    return train(fold.x_train, fold.y_train, **settings).predict_proba(fold.x_test)[:, 1]


def peers(fold: Fold) -> tuple[Figures, Figures]:
    """Logistic regression, and boosting with early stopping."""
    numbers = [*fold.x_train.select_dtypes("number")]
    texts = [name for name in fold.x_train if name not in numbers]
    scaled = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    one_hot = OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=20)
    codes = OrdinalEncoder(
        handle_unknown="use_encoded_value",
        unknown_value=np.nan,
        max_categories=_MAX_PEER_CATEGORIES,
    )
    boosting = HistGradientBoostingClassifier(
        max_iter=1000, early_stopping=True, categorical_features=range(len(texts)), random_state=0
    )
    logistic, boosted = (
        figures(fold.y_test, peer.fit(*fold[:2]).predict_proba(fold.x_test)[:, 1])
        for peer in (
            make_pipeline(
                make_column_transformer((one_hot, texts), (scaled, numbers)),
                LogisticRegression(max_iter=1000),
            ),
            make_pipeline(
                make_column_transformer((codes, texts), ("passthrough", numbers)), boosting
            ),
        )
    )
    return logistic, boosted


def private_settings(name: str) -> dict[str, Any]:
    listed = {"classes": "0,1", "levels": _HEART_LEVELS, "categorical": [*_HEART_LEVELS]}
    return {"epsilon": EPSILON} | (listed if name == "heart" else {})


def mixed_tables(setup: Setup) -> Rows:
    peer_heads = "pooled logistic regression", "pooled boosting"
    yield "data", "four sites", "calibration slope", *peer_heads, f"ε = {EPSILON}", "its mean risk"
    for name in TABLES:
        found = [
            [
                figures(fold.y_test, our_risks(fold, seed=seed)),
                *peers(fold),
                figures(fold.y_test, our_risks(fold, seed=seed, **private_settings(name))),
            ]
            for seed, fold in enumerate(folds(name, setup.data))
        ]
        means = [Figures(*own) for own in np.mean(found, axis=0)]
        ours, *others = (f"{own.auroc:.4f}, {own.log_loss:.4f}" for own in means)
        yield name, ours, f"{means[0].slope:.2f}", *others, f"{means[-1].risk:.2f}"


def _odds_ratio_gaps(x: pd.DataFrame, y: np.ndarray) -> np.ndarray:
    """(terms, 3): how far each log odds ratio and its interval's ends are from the pooled ones.

    The unit is the pooled standard error.
    """
    ratios = train(x, y, method="logistic", effects="linear").explanation.odds_ratios
    terms = [
        x[own.column] == own.term.split(" vs ")[0] if " vs " in own.term else x[own.column]
        for own in ratios
    ]
    design = np.column_stack([*terms, np.ones(len(y))]).astype(float)
    pooled = LogisticRegression(C=np.inf, fit_intercept=False, solver="newton-cholesky", tol=1e-9)
    variances = pooled.fit(design, y).predict_proba(design).prod(axis=1)
    errors = np.sqrt(np.linalg.inv(design.T * variances @ design).diagonal())[:-1, None]
    expected = pooled.coef_.T[:-1] + _Z_95 * errors * [0, -1, 1]
    return np.abs(np.log([[own.ratio, *own.interval] for own in ratios]) - expected) / errors


def support2(setup: Setup) -> Rows:
    fold = next(folds("support2", setup.data))
    moves = [np.abs(our_risks(fold) - our_risks(fold)) for _ in range(TESTED_FOLDS)]
    x, y = TABLES["support2"](setup.data)
    x = x[_STUDIED.split()]
    complete = x.notna().all(axis=1).to_numpy()
    gaps = _odds_ratio_gaps(x[complete], y[complete])
    yield "figure", "value"
    yield "95% of the risks differ between two runs by under", f"{np.quantile(moves, 0.95):.3f}"
    for name, own in ("odds ratios", gaps[:, 0]), ("intervals' ends", gaps[:, 1:]):
        yield f"largest gap of {len(gaps)} terms' {name}", f"{own.max():.2f} standard errors"


def table_canaries(setup: Setup) -> Rows:
    yield "data", "rows", *(f"`{method}`" for method in _METHODS)
    for name in "heart", "support2", "annthyroid":
        x, y = TABLES[name](setup.data)
        aucs = [
            np.mean([canary_auc(x, y, method=method, seed=seed) for seed in range(SEEDS)])
            for method in _METHODS
        ]
        yield name, f"{len(y):,}", *(f"{auc:.2f}" for auc in aucs)
