import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from dksvd import (
    KSVD,
    AutoClassifier,
    DKSVDClassifier,
    KSVDClassifier,
    LogisticClassifier,
    RefinedClassifier,
    TreesClassifier,
)
from dksvd.sparse.dictionary import unit_rows
from tests.samples import blobs, digits

CLASSIFIERS = [RefinedClassifier, DKSVDClassifier, KSVDClassifier]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [*CLASSIFIERS, KSVD])
def test_scikit_learns_own_checks(kind):
    assert check_estimator(kind())


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_the_same_checks_of_trees_and_the_logistic_regression_under_them():
    assert check_estimator(TreesClassifier(max_iter=5))


@pytest.mark.parametrize("kind", [AutoClassifier, LogisticClassifier])
def test_the_other_estimators_learn_iris(kind):
    x, y = load_iris(return_X_y=True)
    assert kind().fit(x[::2], y[::2]).score(x[1::2], y[1::2]) > 0.88


def test_grid_search_in_a_pipeline_with_a_data_frame_and_string_labels():
    iris = load_iris(as_frame=True)
    y = iris.target_names[iris.target]
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), KSVDClassifier())
    search = GridSearchCV(pipeline, {"ksvdclassifier__n_nonzero_coefs": [1, 2]}, cv=3)
    assert search.fit(iris.data, y).best_score_ > 0.85
    assert set(search.predict(iris.data)) == set(iris.target_names)


def test_text_columns_and_labels_that_differ_only_in_case():
    frame = pd.DataFrame({"y": ["red", "blue"] * 60, "size": np.random.default_rng(0).random(120)})
    y = np.array(["a", "A"] * 60)
    assert (RefinedClassifier().fit(frame, y).predict(frame) == y).all()


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_digits_flat_and_as_images(kind):
    x, y = digits()
    for rows in x, x.reshape(-1, 8, 8):
        assert kind().fit(rows[:1300], y[:1300]).score(rows[1300:], y[1300:]) > 0.94


def test_a_class_weight_raises_that_classs_recall():
    x, y = blobs(features=1, classes=2)
    x += 2 * np.random.default_rng(1).standard_normal(x.shape)
    plain, weighted = (KSVDClassifier(class_weight=w).fit(x, y).predict(x) for w in (None, {1: 9}))
    assert (weighted[y == 1] == 1).mean() > (plain[y == 1] == 1).mean() + 0.05


def test_ksvd_recovers_planted_atoms():
    random = np.random.default_rng(0)
    atoms = unit_rows(random.standard_normal((40, 24)))
    codes = random.standard_normal((4000, 40)) * (random.random((4000, 40)).argsort(axis=1) < 3)
    learner = KSVD(40, n_nonzero_coefs=3, max_iter=60).fit(x := codes @ atoms)
    assert (np.abs(atoms @ learner.components_.T).max(axis=1) > 0.97).mean() >= 0.8
    assert np.linalg.norm(
        learner.inverse_transform(learner.transform(x)) - x
    ) < 0.25 * np.linalg.norm(x)


def test_ksvd_tells_classes_apart_when_each_could_span_the_space():
    x, y = load_iris(return_X_y=True)
    assert KSVDClassifier(n_nonzero_coefs=5).fit(x, y).score(x, y) > 0.9
