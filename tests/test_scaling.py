"""Columns' moments from protected sums, and the scaling chosen from them."""

import numpy as np
import pytest

from dksvd.methods import make_job
from dksvd.models.scaler import Moments, likely_scaling, make_scaler
from dksvd.simulation.federation import LocalFederation, simulate
from tests.samples import blobs, site_tables


def measured(x):
    federation = LocalFederation(site_tables(x, np.arange(len(x)) % 2, 3), make_job(test_share=0))
    while not federation.first.state.get(Moments):
        federation.step()
    return federation.first.state[Moments]


def moments(mean, std):
    mean, std = np.broadcast_arrays(np.asarray(mean, float), np.asarray(std, float))
    return Moments(mean=mean, std=std, present=np.ones(len(mean)))


def test_moments_are_found_at_any_scale():
    mean, std = np.array([0, 5e-7, -3e9, 2020, 1.7e9]), np.array([1, 1e-7, 1e9, 3, 1e6])
    found = measured(mean + std * np.random.default_rng(0).standard_normal((3000, 5)))
    np.testing.assert_allclose((found.mean - mean) / std, 0, atol=0.25)
    np.testing.assert_allclose(found.std, std, rtol=0.3)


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
