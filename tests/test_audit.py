import json
from functools import cache

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from dksvd.aggregation.masks import Masks
from dksvd.audit import views
from dksvd.audit.matching import neighbours
from dksvd.audit.membership import threshold_test
from dksvd.audit.rows import choose_held_out
from dksvd.audit.run import audit
from dksvd.audit.verdict import luck_bar
from dksvd.base.errors import DksvdError
from dksvd.data.table import table_from_arrays
from dksvd.methods import make_job
from dksvd.simulation.federation import LocalFederation
from dksvd.sparse.dictionary import unit_rows
from dksvd_cli.main import main
from tests.samples import blobs, digits, site_tables

SHORT = {"warmup": 2, "iterations": 4}


@cache
def few_digits():
    x, y = digits()
    return x[y < 4][:300], y[y < 4][:300]


def audited(x, y, sites=5, **settings):
    return audit(site_tables(x, y, sites), make_job(**SHORT | settings))


def finding(result, view, target):
    (only,) = (f for f in result.verdict.findings if (f.view, f.target) == (view, target))
    return only


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "refined", "warmup": 0},
        {"method": "refined", "iterations": 0},
        {"method": "dksvd", "warmup": 0},
        {"method": "dksvd", "iterations": 0},
        {"method": "ksvd", "consensus": "gossip", "topology": "ring"},
    ],
)
def test_each_unprotected_stage_shows_exact_residuals(settings):
    # Exact, so the audit codes rows just as the stage does.
    result = audited(*few_digits(), sites=20, protection="none", **settings)
    messages = finding(result, views.MESSAGES, "residuals")
    assert messages.found and messages.training.cosine > 0.99999
    assert messages.held_out.ratio > 0.5


def test_the_papers_schedule_shows_rows():
    settings = {"method": "ksvd", "schedule": "per-atom", "power_steps": 1, "sparsity": 1}
    assert audited(*few_digits(), protection="none", **settings).verdict.found


@pytest.mark.parametrize("method", ["refined", "dksvd", "ksvd"])
def test_the_default_shows_no_row(method):
    result = audited(*few_digits(), method=method)
    assert not result.verdict.found and not result.verdict.blind
    assert set(result.vectors) == set(views.VIEWS)


@pytest.mark.parametrize("classes", [(), ("0", "1", "2", "3", "9")])
def test_a_class_of_three_rows_shows_only_without_protection(classes):
    (x, y), (all_x, all_y) = few_digits(), digits()
    x, y = np.vstack([all_x[all_y == 9][:3], x]), np.append([9] * 3, y)
    rare = set(np.flatnonzero(np.concatenate([y[site::5] for site in range(5)]) == 9))
    assert not audited(x, y, classes=classes).verdict.found
    assert rare & set(audited(x, y, classes=classes, protection="none").verdict.found)


@pytest.mark.parametrize("method", ["ksvd", "dksvd"])
def test_averaging_does_not_show_the_one_row_of_a_class_that_another_site_holds(method):
    x, y = few_digits()
    owner = y.copy()
    owner[np.unique(y, return_index=True)[1]] += 1
    sites = {
        f"s{n}": (table_from_arrays(x[owner % 4 == n], y[owner % 4 == n]), None) for n in range(4)
    }
    result = audit(sites, make_job(method=method))
    assert finding(result, views.AVERAGES, "residuals").training.ratio > 0.5


def test_missing_masks_and_noise_are_noticed(monkeypatch):
    monkeypatch.setattr(Masks, "cover_words", lambda self, words: None)
    monkeypatch.setattr("dksvd.aggregation.safeguards.Safeguards.noise", lambda *_: 0.0)
    assert audited(*few_digits(), sites=20).verdict.found


@pytest.mark.parametrize("jitter", [0, 0.01])
def test_copies_of_rows_neither_hide_a_leak_nor_raise_an_alarm(jitter):
    x, y = (np.repeat(part[:150], 3, axis=0) for part in few_digits())
    x = x + jitter * np.random.default_rng(0).standard_normal(x.shape)
    assert audited(x, y, sites=20, protection="none").verdict.found
    # Three copies weigh three times against the default noise, so only this rules a leak out.
    assert not audited(x, y, epsilon=3, classes="0,1,2,3").verdict.found


@pytest.mark.parametrize("features", [1, 2, 4])
def test_luck_in_few_features_raises_no_alarm(features):
    verdict = audited(*blobs(500, features)).verdict
    assert min(found.training.ratio for found in verdict.findings) < 0.5
    assert not verdict.found
    assert verdict.blind or features > 1


@pytest.mark.parametrize(("power", "held", "training"), [(2, 15, 60), (8, 200, 20_000)])
def test_luck_passes_the_bar_as_often_as_stated(power, held, training):
    random = np.random.default_rng(0)
    bars = np.array(
        [luck_bar(random.random(held) ** (1 / power), training, 0.01) for _ in range(4000)]
    )
    assert 0.005 < (1 - (1 - bars**power) ** training).mean() < 0.012


def test_neighbours_agree_with_a_full_sort():
    vectors, targets = np.split(unit_rows(np.random.default_rng(0).normal(size=(300, 6))), [40])
    sines = np.sqrt(1 - (vectors.astype(float) @ targets.T) ** 2)
    nearest, distances = neighbours(vectors, targets)
    np.testing.assert_array_equal(nearest, sines.argsort(axis=1)[:, :5])
    np.testing.assert_allclose(distances, np.sort(sines)[:, :5], atol=1e-5)


def test_groups_are_held_out_whole():
    x, y = blobs(300)
    patient = np.arange(300) // 6
    table = table_from_arrays(np.column_stack([patient, x]), y)
    job = make_job(group="1", **SHORT)
    (federation := LocalFederation({"site": (table, None)}, job)).run()
    held = choose_held_out([table], job, federation.first.state)
    assert 50 < held.sum() < 80
    assert not set(patient[held]) & set(patient[~held])


def test_too_few_rows_for_a_control_are_refused():
    with pytest.raises(DksvdError, match="too few rows to audit"):
        audited(*blobs(40, classes=2), sites=3, protection="none")


def test_the_membership_interval_covers_the_true_auc():
    random, covered = np.random.default_rng(0), 0
    for _ in range(300):
        members, others = random.integers(5, size=400), random.integers(5, size=50)
        result = threshold_test("loss", members, others)
        covered += result.interval[0] < 0.5 < result.interval[1]
    assert 275 <= covered <= 295
    truth = np.arange(450) >= 400
    assert result.auc == pytest.approx(roc_auc_score(truth, np.append(members, others)))


def test_a_model_that_memorises_fails_the_membership_test():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(200, 60)), random.integers(2, size=200)
    result = audited(x, y, protection="none", method="ksvd", atoms=60)
    assert all(test.interval[0] > 0.7 for test in result.membership)


def test_the_command_fails_only_if_rows_are_found(tmp_path, capsys):
    x, y = few_digits()
    np.savez(path := tmp_path / "rows.npz", x=x, y=y)
    words = ["audit", str(path), "--sites", "20", "--warmup", "2", "--iterations", "2"]
    assert main(words) == 0
    text = capsys.readouterr().out
    assert "No row was found" in text and "Canary test on 30 rows" in text
    assert main([*words, "--protection", "none", "--json"]) == 3
    report = json.loads(capsys.readouterr().out)
    assert report["rows_found"] == sum(report["found_by_site"].values()) > 0
    assert report["training_rows"] + report["held_out_rows"] == len(x)
    low, high = report["canaries"]["interval"]
    assert low <= report["canaries"]["auc"] <= high
