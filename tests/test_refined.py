"""The default method: what it learns, and what it must not see."""

import numpy as np
import pytest
from sklearn.datasets import make_moons

from dksvd.aggregation.contribution import MIN_SUPPORT
from dksvd.engine.state import Census
from dksvd.methods import make_job
from dksvd.methods.dictionary.contenders import code_contenders
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.simulation.federation import LocalFederation, simulate
from dksvd.steps.calibration import make_ensemble
from tests.samples import blobs, digits, site_tables, split

PLAIN = {"protection": "none", "test_share": 0}


def error(x, y, rows, **settings):
    model = simulate([(x[:rows], y[:rows])], **settings)
    return np.mean(model.predict(x[rows:]) != y[rows:])


def test_refining_beats_the_dictionaries_it_starts_from():
    x = np.random.default_rng(0).standard_normal((2000, 8))
    y = (x[:, 0] * x[:, 1] > 0).astype(int)  # six of the columns say nothing
    assert error(x, y, 1000, **PLAIN) < 0.07
    assert error(x, y, 1000, iterations=0, **PLAIN) > 0.15


def test_two_features_are_enough():
    assert error(*make_moons(1500, noise=0.2, random_state=0), 500, **PLAIN) < 0.06


def test_digits_with_protection_on():
    assert error(*digits(), 1200) < 0.04


def test_a_faint_signal_in_more_features_than_rows():
    random = np.random.default_rng(0)
    y = random.integers(2, size=600)
    x = random.standard_normal((600, 1000))
    x += random.standard_normal((600, 3)) @ random.standard_normal((3, 1000)) / 2
    x[:, :50] += y[:, None]
    assert error(x, y, 200, **PLAIN) < 0.08


@pytest.mark.parametrize("method", ["refined", "ksvd", "dksvd"])
def test_probabilities_are_calibrated_when_labels_are_noisy(method):
    x, y = blobs(6000)
    random = np.random.default_rng(1)
    y = np.where(random.random(len(y)) < 0.3, random.integers(3, size=len(y)), y)
    chances = simulate([(x[:3000], y[:3000])], method=method, **PLAIN).predict_proba(x[3000:])
    assert abs(chances.max(axis=1).mean() - np.mean(chances.argmax(axis=1) == y[3000:])) < 0.06


def test_balanced_weights_find_more_of_a_rare_class():
    random = np.random.default_rng(0)
    y = (random.random(6000) < 0.04).astype(int)
    x = random.standard_normal((6000, 4)) + 0.8 * y[:, None]

    def recall(**settings):
        model = simulate([(x[:3000], y[:3000])], iterations=30, **PLAIN, **settings)
        return model.predict(x[3000:][y[3000:] == 1]).mean()

    assert recall() < 0.4 < 0.6 < recall(class_weight="balanced")


@pytest.mark.parametrize("rows", [2, 10])
@pytest.mark.parametrize("features", [1, 3])
def test_the_smallest_tables_are_learned(rows, features):
    x = np.linspace(1, 2, rows)[:, None] ** np.arange(1, features + 1)
    y = np.arange(rows) * 2 // rows
    assert (simulate([(x, y)], **PLAIN).predict(x) == y).all()


def test_given_options_win():
    settings = {"atoms": 12, "sparsity": 2, "scaling": "center", "warmup": 2, "iterations": 7}
    model = simulate([blobs()], **settings)
    own = model.ensemble.member(DictionaryClassifier)
    assert (len(own.atoms), own.sparsity, own.extractor.scaling) == (12, 2, "center")
    assert own.extractor.metric is None
    assert [len(curve) for curve in model.curves.values()] == [2, 7]


def test_many_rows_take_few_sums():
    x, y = blobs(42_000, 4)
    model = simulate(split(x[:40_000], y[:40_000], 2), method="refined", atoms=12)
    assert sum(map(len, model.curves.values())) < 40
    assert np.mean(model.predict(x[40_000:]) != y[40_000:]) < 0.1


def test_among_many_classes_a_row_is_coded_under_its_own_and_the_nearest():
    x, y = blobs(3000, 24, classes=60)
    y[y == 7] = 8  # a class without rows has no atoms, and is no contender
    settings = {"method": "refined", "iterations": 4, "classes": [*map(str, range(60))]}
    model = simulate([(x, y)], **PLAIN, **settings)
    classifier = model.ensemble.member(DictionaryClassifier)
    rows, wrong = classifier.extractor.apply(x), (y + 30) % 60
    classes, codes = code_contenders(classifier, rows, wrong, classifier.sparsity)
    every = classifier.dictionary.squared_residuals(rows, classifier.sparsity)
    np.testing.assert_allclose(codes.residual, np.take_along_axis(every, classes, 1), atol=1e-4)
    assert classes.shape[1] < 30 and np.diff(np.sort(classes)).all()
    assert (classes[:, 0] == wrong).all() and (classes[:, 1:] != 7).all()
    assert (classes == every.argmin(axis=1)[:, None]).any(axis=1).all()
    assert np.mean(model.predict(x) != y) < 0.01


def test_the_division_of_rows_does_not_matter():
    x, y = blobs()
    settings = {"warmup": 2, "iterations": 6, **PLAIN}
    one, again = simulate([(x, y)], **settings), simulate([(x, y)], **settings)
    by_class = simulate([(x[y == label], y[y == label]) for label in range(3)], **settings)
    assert one.fingerprint == again.fingerprint
    np.testing.assert_allclose(by_class.predict_proba(x), one.predict_proba(x), atol=1e-3)


def test_test_rows_take_no_part():
    x, y = blobs()
    job = make_job(protection="none", iterations=6)
    federation = LocalFederation(site_tables(x, y, 1), job)
    federation.run()
    state, site = federation.first.state, federation.first.site
    tested = np.isin(x[:, 0], site.rows(state, "test").features()[:, 0])
    assert tested.sum() > 30

    # The same run from the same counts, with the test rows gone.
    again = LocalFederation(site_tables(x[~tested], y[~tested], 1), job)
    while not again.first.state.get(Census):
        again.step()
    again.first.state = again.first.state.having(state[Census])
    again.run()
    mine, theirs = (make_ensemble(job, own) for own in (state, again.first.state))
    np.testing.assert_allclose(mine.logits(x), theirs.logits(x), atol=1e-4)


def test_no_atom_becomes_a_row_with_thirty_rows_a_class():
    x, y = blobs(90, 64)
    model = simulate(split(x, y, 3), test_share=0)
    own, rows = (
        model.ensemble.member(DictionaryClassifier),
        model.ensemble.member(DictionaryClassifier).extractor.apply(x),
    )
    assert (own.sizes * MIN_SUPPORT <= np.bincount(y)).all()
    # Beyond its class's mean, a row is noise that only a leak could put in an atom.
    means = np.stack([rows[y == label].mean(axis=0) for label in range(3)])
    private = rows - means[y]
    private /= np.linalg.norm(private, axis=1, keepdims=True)
    assert np.abs(private @ own.atoms.T).max() < 0.6


@pytest.mark.parametrize("method", ["refined", "ksvd"])
def test_a_private_run_keeps_to_its_budget_and_learns(method):
    x, y = blobs(8000)
    federation = LocalFederation(
        site_tables(x[:6000], y[:6000], 3), make_job(method=method, epsilon=3)
    )
    model = federation.run()
    assert federation.first.state.spent == pytest.approx(1)
    assert np.mean(model.predict(x[6000:]) != y[6000:]) < 0.03
