import errno
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from dksvd import DksvdError, load_model
from dksvd.data.table import table_from_arrays
from dksvd.methods import make_job
from dksvd.pipeline.model import Model
from dksvd.simulation.federation import fit
from tests.samples import QUICK, blobs

X, Y = blobs(features=2, classes=2)


@pytest.fixture(scope="module")
def model():
    return fit(table_from_arrays(X, Y), make_job(**QUICK, protection="none"))


def test_a_saved_model_predicts_as_before_and_fit_is_deterministic(model, tmp_path):
    model.save(tmp_path / "model")
    assert np.array_equal(load_model(tmp_path / "model").predict_proba(X), model.predict_proba(X))
    assert fit(table_from_arrays(X, Y), model.job).to_bytes() == model.to_bytes()


@given(st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_a_damaged_file_is_refused(model, place, flip, cut):
    content = bytearray(model.to_bytes())
    content[place % len(content)] ^= flip
    try:
        read = Model.from_bytes(bytes(content[: place % len(content) if cut else None]), "it")
    except DksvdError:
        return
    assert read.to_bytes() == model.to_bytes()  # the change fell on padding


@pytest.mark.parametrize("sizes", [[30, 30], [-1, 31], [2**62, 2**62], [30]])
def test_sizes_that_would_lead_the_kernel_astray_are_refused(model, sizes):
    member = model.ensemble.members[0].model_copy(update={"sizes": np.array(sizes)})
    ensemble = model.ensemble.model_copy(update={"members": (member,)})
    forged = model.model_copy(update={"ensemble": ensemble})
    with pytest.raises(DksvdError, match="damaged"):
        Model.from_bytes(forged.to_bytes(), "it")


def test_a_files_arrays_are_named_by_their_place(model):
    names = safetensors.numpy.load(model.to_bytes()).keys()
    assert {"census.counts", "ensemble.members.0.atoms", "ensemble.bias"} <= names


def test_replace_refuses_a_misspelt_field_and_a_wrong_value(model):
    for change in {"sead": 1}, {"seed": -1}:
        with pytest.raises(ValueError, match=next(iter(change))):
            model.job.replace(**change)


def test_a_later_format_asks_for_an_upgrade(model, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(Model, "VERSION", Model.VERSION + 1)
        content = model.to_bytes()
    with pytest.raises(DksvdError, match="upgrade"):
        Model.from_bytes(content, "it")


def test_a_failed_save_keeps_the_old_file(model, tmp_path, monkeypatch):
    model.save(tmp_path / "model")

    def half(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(OSError, match="No space"):
        model.save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [model.to_bytes()]


@pytest.mark.parametrize("x", [np.ones((3, 3)), np.ones((3, 1)), np.ones(2), [[np.inf, 1]]])
def test_rows_of_the_wrong_shape_are_refused(model, x):
    with pytest.raises(DksvdError):
        model.predict(x)


def test_figures_agree_with_scikit_learn(model):
    y = np.where(np.arange(len(Y)) % 5 == 0, 1, Y)
    figures, predicted = model.evaluate(table_from_arrays(X, y))[0], model.predict(X)
    assert np.array_equal(figures.confusion, metrics.confusion_matrix(y, predicted))
    assert figures.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(y, predicted))
    auroc = metrics.roc_auc_score(y, model.predict_proba(X)[:, 1])
    assert figures.auroc == pytest.approx(auroc, abs=1e-3)
    assert figures.accuracy_interval[0] < (predicted == y).mean() < figures.accuracy_interval[1]


def test_columns_numbered_from_zero_are_not_read_one_off(model):
    assert np.array_equal(model.predict(pd.DataFrame(X)), model.predict(X))
    with pytest.raises(DksvdError, match="3 unnamed columns"):
        model.predict(pd.DataFrame(np.column_stack([X, Y])))
