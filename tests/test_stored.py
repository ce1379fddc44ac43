"""What an earlier release stored still opens whole. tests/stored/ has a folder for each version.

Never change those files. A change to a format adds a version, a migration and a new folder.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import log_softmax

from coordinator.conductor import join_command
from coordinator.journal import Journal
from dksvd import DksvdError, load_model
from dksvd.base.settings_files import read_settings
from dksvd.methods import make_job
from dksvd.pipeline.model import Model
from dksvd.pki.roster import Roster
from dksvd.report.page import render
from site_server.consent import Approvals, Budget, Proposal
from site_server.policy import Policy
from tests.samples import QUICK, clinic, digits


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda p: p.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def new_rows(model):
    """Usual rows, and some with a missing, an unseen or a wild value."""
    if model.extractor:
        images = digits()[0][:12].reshape(-1, 8, 8)
        images[0, 2, 2] = np.nan
        return images
    rows = clinic(9, 12)
    rows.loc[0, "Age"], rows.loc[1, "Smoker"], rows.loc[2, "Dose"] = np.nan, "Pipe", 1e6
    return rows


def test_models_give_the_probabilities_that_their_own_release_gave(stored):
    for name, logits in json.loads((stored / "logits.json").read_text()).items():
        model = load_model(stored / f"{name}.dksvd")
        expected = log_softmax(logits, axis=1)
        for same in model, Model.from_bytes(model.to_bytes(), "a copy"):
            found = log_softmax(same.logits(new_rows(model)), axis=1)
            np.testing.assert_allclose(found.clip(-100), expected.clip(-100), atol=2e-3)


def test_every_model_opens_whole(stored):
    for path in stored.glob("*.dksvd"):
        fields = json.loads(safetensors.numpy.load_file(path)["fields"].tobytes())
        model = load_model(path)
        assert model.job.model_dump(mode="json").items() >= fields["job"].items()
        assert (
            list(model.notes) == fields["notes"] and model.curves.keys() == fields["curves"].keys()
        )
        assert "Protection" in render(model, path.name)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_site_leaves_the_unfinished_run_of_another_release_intact(federation):
    old, site = Path(__file__).with_name("stored") / "1", federation.root / "s0"
    shutil.copytree(old / "run", site / "run")
    journal = json.loads((old / "run.json").read_text())
    resumed = Journal(**journal | {"version": 2})
    with pytest.raises(DksvdError, match=r"release 0\.1\.0 began this run"):
        federation.running["s0"]._service.host.admit(join_command(resumed))
    assert files_in(site / "run") == files_in(old / "run")
    federation.train(**QUICK)
    assert files_in(site / f"run-{resumed.run}") == files_in(old / "run")


def test_an_approval_still_holds(stored):
    job, approvals = make_job(method="refined", label="outcome", atoms=8), Approvals(stored)
    proposal = Proposal(job=job, sites=("s0", "s1", "s2"), model_copy_wanted=True)
    approvals.require(proposal)
    approvals.use(proposal)
    with pytest.raises(DksvdError, match="must approve"):
        approvals.require(proposal)


def test_a_sites_settings_still_read(stored):
    assert read_settings(stored / "policy.toml", Policy).least_sites == 3
    assert list(read_settings(stored / "roster.toml", Roster).members) == ["s0", "s1", "s2"]
    assert [debit.epsilon for debit in Budget.load(stored).debits] == [20]
