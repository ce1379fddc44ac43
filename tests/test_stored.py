"""What an earlier release stored still opens whole. tests/stored/ has a folder for each version.

Never change those files. A change to a format adds a version, a migration and a new folder.
"""

import json
import shutil
from pathlib import Path

import pytest

from dksvd import load_model
from dksvd.base.settings_files import read_settings
from dksvd.engine.job import Job
from dksvd.engine.trainer import Trainer
from dksvd.pipeline.model import make_model
from dksvd.pki.roster import Roster
from dksvd.simulation.sites import federate
from site_server.consent import Budget
from site_server.policy import Policy
from site_server.run_store import RunStore
from tests.samples import clinic, digits, sites_of


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda p: p.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def knows_the_clinic(model):
    new = clinic(9)
    return (model.predict(new) == new["Outcome"]).mean() > 0.9


def test_models_still_predict(stored):
    assert knows_the_clinic(load_model(stored / "table.dksvd"))
    x, y = digits()
    predicted = load_model(stored / "images.dksvd").predict(x[y < 2].reshape(-1, 8, 8))
    assert (predicted == y[y < 2]).mean() > 0.95


def test_an_unfinished_run_goes_on_from_its_checkpoint(stored):
    store, journal = RunStore.open(stored), json.loads((stored / "run.json").read_text())
    assert (store.manifest.run, store.job) == (journal["run"], Job(**journal["job"]))
    state = store.restore(journal["step"])
    federation = federate(sites_of([clinic(seed) for seed in range(3)]), store.job)
    for trainer in federation.trainers.values():
        Trainer.__init__(trainer, trainer.site, trainer.aggregator, state)
    federation.run()
    assert state.step > 0 and knows_the_clinic(make_model(store.job, federation.first.state))


def test_a_sites_settings_still_read(stored):
    assert read_settings(stored / "policy.toml", Policy).least_sites == 3
    assert list(read_settings(stored / "roster.toml", Roster).members) == ["s0", "s1", "s2"]
    assert [debit.epsilon for debit in Budget.load(stored).debits] == [20]
