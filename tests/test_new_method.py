"""A method that is defined here alone gets daemons, the model file, the report and the audit."""

import math

import numpy as np
import pytest

from dksvd import DksvdError, load_model
from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.aggregation.layout import Layout
from dksvd.audit.run import audit
from dksvd.base.records import Array
from dksvd.engine.job import option
from dksvd.engine.stage import Stage
from dksvd.engine.state import Census
from dksvd.methods import METHODS, Method, make_job
from dksvd.models.predictor import Predictor, Prototypes
from dksvd.models.scaler import Moments, make_scaler
from dksvd.report.page import render
from dksvd.sparse.dictionary import unit_rows
from dksvd.steps.calibration import calibration_stage
from dksvd_cli.main import main
from tests.samples import blobs, digits, site_tables
from tests.test_sensitivity import bounded_moves, mixed_table


@pytest.fixture(autouse=True)
def nearest_centroid():
    class Centroids(Predictor):
        means: Array

        @property
        def classes(self):
            return len(self.means)

        @property
        def summary(self):
            return f"{self.classes} centroids"

        @property
        def prototypes(self):
            return Prototypes("centroid", self.means, np.ones(self.classes, int))

        def scores(self, rows):
            return rows @ self.means.T

    class NearestCentroid(Method):
        NAME = "centroid"

        noise_length: float = option(1.0, "centroid: the length of the noise in each mean", gt=0)

        def stages(self, state):
            return [Stage("means", self.sum_means), calibration_stage()]

        def sum_means(self, site, state):
            scaler, rows = make_scaler(state[Moments]), site.rows(state, "train")
            one_hot = np.eye(len(state[Census].counts))[rows.labels]
            total = yield Contribution(
                Kind.CLASS_MEANS,
                one_hot.T @ rows.extracted(scaler),
                sensitivity=1,
                min_noise=self.noise_length / math.sqrt(scaler.width),
                layouts=(Layout(scaler),),
            )
            return state.having(Centroids(extractor=scaler, means=unit_rows(total.values)))

    yield
    del METHODS["centroid"]


@pytest.mark.parametrize("settings", [{}, {"epsilon": 20, "classes": "0,1,2"}])
def test_it_trains_on_daemons_and_is_saved_and_reported(federation, settings):
    outcome = federation.train(method="centroid", noise_length=2, **settings)
    model, (x, y) = load_model(federation.root / "s1" / "model.dksvd"), blobs(seed=1)
    assert model.job.noise_length == 2 and model.fingerprint == outcome.model.fingerprint
    assert model.predict_proba(x)[np.arange(len(y)), y].mean() > 0.8
    page = render(model, "model")
    assert "3 centroids" in page and "atoms" not in page


def test_its_options_reach_the_command(tmp_path):
    np.savez(rows := tmp_path / "rows.npz", **dict(zip("xy", blobs(), strict=True)))
    words = ["fit", str(rows), "--out", str(tmp_path / "m"), "--noise-length=3"]
    assert main([*words, "--method=centroid"]) == 0
    assert load_model(tmp_path / "m").job.noise_length == 3
    with pytest.raises(DksvdError, match="--method centroid does not take --atoms"):
        make_job(method="centroid", atoms=3)


def test_the_audit_finds_its_rows_only_without_protection():
    x, y = (part[:120] for part in digits())
    sites = site_tables(x, y, 12)  # most sites hold a class in one row
    assert not audit(sites, make_job(method="centroid", classes=list(range(10)))).verdict.found
    assert audit(sites, make_job(method="centroid", protection="none")).verdict.found


def test_its_sensitivity_is_checked(monkeypatch):
    reached = bounded_moves(mixed_table(), make_job(method="centroid"), monkeypatch)
    assert reached[Kind.CLASS_MEANS] == pytest.approx(1, abs=1e-3)
