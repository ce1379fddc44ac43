"""Exact figures agree with scikit-learn, and noisy ones with each other and the truth."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy.special import softmax
from sklearn import calibration, inspection, metrics

from coordinator import simulate
from dksvd import DksvdError, load_model
from dksvd.models.metrics import exact_figures, figures
from dksvd.models.scores import Bins, count_on_ladder, scored
from dksvd.models.tally import Tally, whole_counts
from dksvd.simulation.comparison import compare_figures
from dksvd.simulation.federation import local_tables
from dksvd_cli.main import main
from tests.samples import QUICK, clinic

DEFAULT_NOISE, PRIVATE_NOISE = 1.15, 17  # at four sites; the latter is that of --group at ε = 3


def calibrated(random, rows, shares=(0.5, 0.5), distance=1.3):
    """Labels, and logits that are the true log-odds."""
    labels = random.choice(len(shares), rows, p=shares)
    x = random.standard_normal((rows, len(shares))) + distance * np.eye(len(shares))[labels]
    return labels, distance * x + np.log(shares)


def names(logits):
    return tuple(map(str, range(logits.shape[1])))


def noisy_figures(random, labels, logits, noise):
    def noisy(values):
        return values + noise * random.standard_normal(len(values))

    rows, count = scored([(labels, logits)]), logits.shape[1]
    tally = Tally(count, Bins.fitted(noisy(count_on_ladder(rows)), noise, count))
    return figures(names(logits), tally.summary(noisy(tally.vector(rows)), noise))


@pytest.mark.parametrize("shares", [(0.9, 0.1), (0.5, 0.3, 0.2)])
def test_exact_figures_agree_with_scikit_learn(shares):
    y, logits = calibrated(np.random.default_rng(0), 2000, shares)
    found, chances = exact_figures(names(logits), scored([(y, logits)])), softmax(logits, axis=1)
    assert found.log_loss == pytest.approx(metrics.log_loss(y, chances))
    brier = ((chances - np.eye(len(shares))[y]) ** 2).sum(axis=1).mean()
    assert found.brier == pytest.approx(brier / 2 if len(shares) == 2 else brier)
    assert np.array_equal(found.confusion, metrics.confusion_matrix(y, logits.argmax(axis=1)))
    expected = sum(own.rows * own.predicted for own in found.calibration) / len(y)
    shown = chances[:, 1] if len(shares) == 2 else chances.max(axis=1)
    assert expected == pytest.approx(shown.mean(), abs=1e-3)
    assert bool(found.thresholds) == bool(found.roc) == (len(shares) == 2)
    for line in found.thresholds:
        flagged = chances[:, 1] > line.threshold
        assert line.sensitivity.value == pytest.approx(flagged[y == 1].mean())
        assert line.npv.value == pytest.approx((y[~flagged] == 0).mean())
    if found.roc:
        area = metrics.roc_auc_score(y, chances[:, 1])
        assert found.auroc == pytest.approx(area, abs=1e-4)
        assert metrics.auc(*zip(*found.roc, strict=True)) == pytest.approx(area, abs=2e-3)


@given(st.lists(st.floats(-50, 50), min_size=1, max_size=9), st.floats(-5, 200))
def test_tidied_counts_are_whole_and_keep_their_total(values, total):
    counts = whole_counts(np.array(values), total)
    assert counts.min() >= 0 and counts.sum() == max(0, round(total))


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.4, 0.3, 0.3)])
def test_noisy_figures_agree_with_their_confusion_matrix(shares):
    random = np.random.default_rng(0)
    for _ in range(30):
        found = noisy_figures(random, *calibrated(random, 150, shares), DEFAULT_NOISE)
        matrix = np.array(found.confusion)
        assert found.rows == matrix.sum() and found.accuracy == matrix.trace() / found.rows
        assert list(found.recall.values()) == list(matrix.diagonal() / matrix.sum(axis=1))
        for line in (line for line in found.thresholds if line.threshold == 0.5):
            assert line.sensitivity.value == found.recall["1"]


def test_a_noisy_log_loss_of_few_easy_rows_is_not_below_their_brier_score():
    random = np.random.default_rng(0)
    runs = [
        noisy_figures(random, *calibrated(random, 80, distance=4), DEFAULT_NOISE) for _ in range(50)
    ]
    assert min(found.log_loss - found.brier for found in runs) >= 0


@pytest.mark.parametrize("noise", [DEFAULT_NOISE, PRIVATE_NOISE])
def test_intervals_cover_the_truth_and_default_noise_moves_the_figures_little(noise):
    random = np.random.default_rng(0)
    truth = exact_figures(("0", "1"), scored([calibrated(random, 400_000)]))
    covered, near = [], []
    for _ in range(200):
        y, logits = calibrated(random, 900)
        found = noisy_figures(random, y, logits, noise)
        wanted = "accuracy", "balanced_accuracy", "auroc", "log_loss", "brier"
        pairs = [(found.estimate(name), getattr(truth, name)) for name in wanted]
        covered.append([own.low <= true <= own.high for own, true in pairs])
        exact = exact_figures(("0", "1"), scored([(y, logits)]))
        near.append(max(abs(found.auroc - exact.auroc), abs(found.log_loss - exact.log_loss)))
    assert np.mean(covered, axis=0).min() >= 0.93
    assert noise == PRIVATE_NOISE or np.quantile(near, 0.97) < 0.015


def test_a_figure_that_the_noise_drowns_is_not_given():
    random = np.random.default_rng(0)
    assert noisy_figures(random, *calibrated(random, 90), PRIVATE_NOISE) is None
    found = noisy_figures(random, *calibrated(random, 900, (0.97, 0.03)), PRIVATE_NOISE)
    assert found.auroc is found.balanced_accuracy is found.recall["1"] is None and not found.roc


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("logit", [np.nan, np.inf, -np.inf, -1e300, 50, 0])
def test_no_logit_takes_a_row_past_the_bound(classes, logit):
    tally = Tally(classes, Bins.fitted(np.full(46, 30.0), 1, classes))
    for label in 0, 1:
        logits = np.where(np.arange(classes) == 1, logit, 0)[None]
        assert np.linalg.norm(tally.vector(scored([(np.array([label]), logits)]))) <= (
            tally.sensitivity + 1e-9
        )


def test_being_sure_of_one_row_does_not_put_its_class_in_the_losses():
    labels, logits = np.arange(300) % 2, np.zeros((300, 2))
    logits[0, 1] = 100
    tally = Tally(2, Bins.fitted(count_on_ladder(scored([(labels, logits)])), 1, 2))
    other = np.append(1, labels[1:])
    move = tally.vector(scored([(labels, logits)])) - tally.vector(scored([(other, logits)]))
    assert np.abs(move[1:4]).max() < 0.1


def hard_clinic(seed):
    frame = clinic(seed, 300)
    return frame.assign(Age=frame["Age"] + np.random.default_rng(seed).normal(0, 12, 300))


@pytest.fixture(scope="module")
def stored_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("figures") / "model.dksvd"
    simulate([hard_clinic(seed) for seed in range(3)], label="Outcome", **QUICK).save(path)
    return path


def test_a_loaded_model_works_with_scikit_learns_tools(stored_model):
    model, x = load_model(stored_model), hard_clinic(9)
    y = x.pop("Outcome")
    for scoring in None, "roc_auc", "neg_log_loss":
        found = inspection.permutation_importance(model, x, y, scoring=scoring, n_repeats=1)
        assert x.columns[found.importances_mean.argmax()] == "Age"
    axes = Figure().subplots()
    assert metrics.RocCurveDisplay.from_estimator(model, x, y, ax=axes).roc_auc > 0.75
    for display in metrics.PrecisionRecallDisplay, calibration.CalibrationDisplay:
        assert display.from_estimator(model, x, y, ax=axes).pos_label == "Malignant"
    matrix = metrics.ConfusionMatrixDisplay.from_estimator(model, x, y, ax=axes).confusion_matrix
    assert matrix.trace() / len(y) == model.score(x, y)
    curve = inspection.partial_dependence(model, x, ["Age"], grid_resolution=3)["average"][0]
    assert curve[0] < curve[-1]


def test_predict_applies_a_threshold_of_evaluates_table(stored_model, tmp_path, capsys):
    frame, rows, out = hard_clinic(9), tmp_path / "rows.csv", tmp_path / "out.csv"
    frame.to_csv(rows, index=False)
    assert main(["evaluate", str(stored_model), str(rows), "--json"]) == 0
    table = json.loads(capsys.readouterr().out)["thresholds"]
    line = next(line for line in table if line["threshold"] == 0.2)
    words = ["predict", str(stored_model), str(rows), "--out", str(out), "--threshold"]
    for threshold in "0.2", "benign=0.8":
        assert main([*words, threshold]) == 0
        flagged = pd.read_csv(out)["prediction"] == "Malignant"
        assert flagged[frame["Outcome"] == "Malignant"].mean() == line["sensitivity"]["value"]
    for wrong in "20", "20%", "0", "ill=0.2":
        assert main([*words, wrong]) == 1 and "threshold" in capsys.readouterr().err


def test_a_comparison_refits_on_the_tables_own_columns(stored_model):
    tables = local_tables([hard_clinic(seed) for seed in range(3)])
    found = compare_figures(tables, load_model(stored_model))
    assert all(own["auroc"] > 0.7 and own["log_loss"] < 0.69 for own in found.values())
    assert all(found[how]["roc"] and found[how]["thresholds"] for how in ("federated", "pooled"))


def test_one_data_frame_is_not_taken_for_a_list_of_sites():
    with pytest.raises(DksvdError, match="for each site"):
        simulate(clinic(0), label="Outcome")
