"""Many number columns: telling a table from a signal, and finding the few that matter."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from dksvd.aggregation.contribution import Sum
from dksvd.simulation.federation import simulate
from dksvd.steps.relevance import measure_relevance
from tests.samples import digits, split

TEST_ROWS = 2000


def flags_beside_measurements(random, rows):
    flags = random.random((rows, 4)) < 0.3
    return np.hstack([flags, random.normal(100, 15, (rows, 50))]), flags @ [3, -3, 3, -3]


def telling_gaps(random, rows):
    gaps = random.random((rows, 60)) < 0.3
    return np.where(gaps, np.nan, random.normal(size=gaps.shape)), gaps[:, :4] @ [3, -3, 3, -3]


def many_quiet_columns(random, rows):
    scores = random.normal(size=(rows, 60))
    return scores * np.repeat([0.1, 10], 30), scores[:, :30].sum(axis=1)


def few_among_many(random, rows):
    x = random.normal(size=(rows, 2000))
    return x, x[:, [7, 300, 555]] @ [2.5, -2.5, 2.5]


def trained_and_tested(make, rows, **settings):
    random = np.random.default_rng(0)
    x, log_odds = make(random, rows + TEST_ROWS)
    x, y = pd.DataFrame(x).add_prefix("c"), (random.random(len(x)) < expit(log_odds)).astype(int)
    model = simulate(split(x[:rows], y[:rows], 3), test_share=0, **settings)
    return model, roc_auc_score(y[rows:], model.predict_proba(x[rows:])[:, 1])


@pytest.mark.parametrize("make", [flags_beside_measurements, telling_gaps, many_quiet_columns])
def test_a_table_is_no_signal_although_its_columns_are_on_one_scale(make):
    model, auroc = trained_and_tested(make, 2000)
    assert not model.explanation.signal and auroc > 0.87


def test_nor_is_it_under_epsilon():
    model, auroc = trained_and_tested(flags_beside_measurements, 6000, epsilon=3, classes=[0, 1])
    assert not model.explanation.signal and auroc > 0.87


@pytest.mark.parametrize("classes", [(3, 8), range(10)])
def test_pixels_are_a_signal(classes):
    x, y = digits()
    kept = np.isin(y, classes)
    assert simulate(split(x[kept], y[kept], 3), iterations=2).explanation.signal


def test_the_few_columns_that_matter_are_found_and_named():
    model, auroc = trained_and_tested(few_among_many, 250, method="trees")
    assert auroc > 0.8  # it is about 0.6 if the columns are not ranked
    assert {*[*model.explanation.importance][:3]} == {"c7", "c300", "c555"}


def before_and_after(random, rows):
    x, change = random.normal(size=(rows, 150)), random.normal(size=rows)
    x[:, 1] = x[:, 0] + 0.1 * change
    return x * np.geomspace(1e-3, 1e3, 150), 8 * change


def test_columns_that_matter_only_together_are_not_ranked_away():
    assert trained_and_tested(before_and_after, 1500, method="logistic", protection="none")[1] > 0.9


def evidence(x, y, noise, quartiles=(-0.67, 0, 0.67)):
    quartiles = np.tile(quartiles, (x.shape[1], 1))
    step = measure_relevance(x, y, np.ones(y.max() + 1, bool), quartiles)
    counts = next(step).values
    with pytest.raises(StopIteration) as end:
        step.send(Sum(counts + noise * np.random.default_rng(1).normal(size=counts.shape), noise))
    return end.value.value


@pytest.mark.parametrize("noise", [0, 1, 10])
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.9, 0.1), [1 / 12] * 12])
def test_neither_luck_nor_noise_makes_a_column_relevant(shares, noise):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(3000, 300)), random.choice(len(shares), 3000, p=shares)
    x[:, 0] += 2 * (y % 2)
    x[:, 1], x[:, 2], x[5:, 3] = 0, np.nan, 0
    found = evidence(x, y, noise)
    assert found[0] > 50 and found[1:].max() < 16 and found[1:].mean() < 1


def test_a_value_that_fills_all_quartiles_is_told_from_those_on_either_side():
    y = (np.arange(1000) < 200).astype(int)
    assert evidence(np.column_stack([2.0 - y, 2.0 + y]), y, 1, (2, 2, 2)).min() > 500


def test_the_order_of_many_classes_hides_no_column():
    y = np.arange(1600) % 16
    x = np.column_stack([y < 8, y % 2]) * 2.0 - 1
    assert evidence(x, y, 1).min() > 100
