"""Columns' moments from protected sums, and the scaling chosen from them."""

import numpy as np
import pytest

from dksvd.aggregation.contribution import Sum
from dksvd.methods import make_job
from dksvd.models.quantiles import Quantiles
from dksvd.models.scaler import Moments, likely_scaling, make_scaler
from dksvd.simulation.federation import LocalFederation, simulate
from dksvd.steps.quantiles import measure_histograms
from tests.samples import blobs, site_tables


def measured(x, kind=Moments, **settings):
    federation = LocalFederation(
        site_tables(x, np.arange(len(x)) % 2, 3), make_job(test_share=0, **settings)
    )
    while not federation.first.state.get(Moments):
        federation.step()
    return federation.first.state[kind]


def moments(mean, std):
    mean, std = np.broadcast_arrays(np.asarray(mean, float), np.asarray(std, float))
    return Moments(mean=mean, std=std, present=np.ones(len(mean)))


def test_moments_are_found_at_any_scale():
    mean, std = np.array([0, 5e-7, -3e9, 2020, 1.7e9]), np.array([1, 1e-7, 1e9, 3, 1e6])
    found = measured(mean + std * np.random.default_rng(0).standard_normal((3000, 5)))
    np.testing.assert_allclose((found.mean - mean) / std, 0, atol=0.25)
    np.testing.assert_allclose(found.std, std, rtol=0.3)


def test_noise_in_an_empty_bin_does_not_set_a_columns_scale():
    step = measure_histograms(np.random.default_rng(0).standard_normal((300, 1)), 300, splits=1)
    counts = next(step).values
    counts[0, -20] = 5  # as many standard deviations of the noise, far beyond any value
    with pytest.raises(StopIteration) as end:
        while True:
            counts = step.send(Sum(counts, noise=1)).values
    histograms, _ = end.value.value
    assert histograms.mean_and_std()[1] < 2


COLUMNS = {
    "normal": lambda random, rows: random.normal(-5, 2, rows),
    "long tail": lambda random, rows: random.lognormal(0, 3, rows),
    "seconds": lambda random, rows: 1.7e9 + random.uniform(0, 300, rows),
    "sentinel": lambda random, rows: np.where(random.random(rows) < 0.1, -999, random.random(rows)),
}


@pytest.mark.parametrize("protection", ["default", "none"])
@pytest.mark.parametrize("rows", [600, 20_000])
def test_quantiles_hold_for_tails_offsets_and_sentinels(rows, protection):
    random, levels = np.random.default_rng(0), np.linspace(0.15, 0.95, 17)
    x = np.column_stack([make(random, rows) for make in COLUMNS.values()])
    found = measured(x, Quantiles, protection=protection).at(levels)
    for name, column, quantiles in zip(COLUMNS, x.T, found, strict=True):
        reached = (column[:, None] < quantiles).mean(axis=0)
        assert np.abs(reached - levels).max() < (0.05 if rows < 1000 else 0.01), name


@pytest.mark.parametrize("rows", [90, 3000])
def test_values_that_many_rows_share_are_found_exactly(rows):
    x = np.column_stack([np.full(rows, 14.62), np.arange(rows) % 3 - 1.0, np.full(rows, np.nan)])
    x[:3, 2] = 7, 700, 70_000
    found = measured(x, Quantiles)
    assert found.at([0.1, 0.5, 0.9]).tolist() == [[14.62] * 3, [-1, 0, 1], [0] * 3]
    assert found.present.tolist() == [1, 1, 0]
    assert measured(x).std[0] == 0


def test_the_ends_are_no_rows_own_values():
    x = np.random.default_rng(0).random((3000, 1))
    x[:2] = 77.7
    assert measured(x, Quantiles).at([1]) < 1.1


def test_dictionaries_lose_nothing_to_a_long_tail():
    x = np.random.default_rng(0).lognormal(0, 3, (3000, 2))
    y = x[:, 0] > 0.5
    model = simulate([(x[:1500], y[:1500])], method="refined")
    assert (model.predict(x[1500:]) == y[1500:]).mean() > 0.95


def test_a_wild_value_and_missing_values_do_not_set_the_scale():
    x = np.random.default_rng(0).standard_normal((3000, 2))
    x[0, 0], x[::2, 1] = 1e12, np.nan
    found = measured(x)
    np.testing.assert_allclose(found.std, 1, rtol=0.3)
    np.testing.assert_allclose(found.present, [1, 0.5], atol=0.05)


@pytest.mark.parametrize(
    ("mean", "std", "scaling"),
    [
        (1, np.ones(10), "standard"),
        (1, np.geomspace(1e-3, 1e3, 100), "standard"),
        (0.5, np.linspace(0, 1, 256), "none"),
        (100, np.ones(256), "center"),
        (0, np.ones(256), "center"),
    ],
)
def test_scaling_follows_from_the_moments(mean, std, scaling):
    assert likely_scaling(moments(mean, std)) == scaling


@pytest.mark.parametrize("scaling", ["none", "center", "standard"])
def test_any_row_is_embedded_at_length_one(scaling):
    scaler = make_scaler(moments([1, 2, 3], [1, 0, 2]), scaling)
    rows = scaler.apply(np.array([[1, 2, 3], [np.nan] * 3, [1e300, -1e300, 0]]))
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(rows[1], rows[0], atol=1e-6)


def test_the_units_of_a_tables_columns_do_not_matter():
    x, y = blobs(900)
    x += 3 * np.random.default_rng(1).standard_normal(x.shape)
    settings = {"protection": "none", "test_share": 0, "iterations": 30}
    other = x * np.geomspace(1e-4, 1e6, x.shape[1])
    plain, rescaled = (simulate([(rows, y)], **settings).predict(rows) for rows in (x, other))
    assert np.mean(plain == rescaled) > 0.93
