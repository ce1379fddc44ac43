"""The model must not memorise rows with wrong labels, and the audit must notice if it does."""

import numpy as np
import pytest

from dksvd.audit.canaries import canary_test
from dksvd.data.table import table_from_arrays
from dksvd.methods import make_job
from dksvd.simulation.federation import LocalFederation
from tests.samples import blobs, digits


def train(sites, job):
    return LocalFederation(sites, job).run()


def mean_auc(x, y, seeds=3, **settings):
    sites = {"only": (table_from_arrays(x, y), None)}
    jobs = [make_job(seed=seed, **settings) for seed in range(seeds)]
    return np.mean([canary_test(sites, job, y).auc for job in jobs])


@pytest.mark.parametrize("method", ["refined", "dksvd", "ksvd"])
def test_wrong_labels_are_not_memorised(method):
    assert mean_auc(*digits(), method=method) < 0.65


@pytest.mark.parametrize("method", ["auto", "logistic", "trees"])
def test_nor_are_they_in_a_table(method):
    assert mean_auc(*blobs(1000, 8), seeds=2, method=method) < 0.65


def test_nor_are_they_between_two_broad_classes():
    x, y = digits()
    assert mean_auc(x, y % 2, seeds=2, method="refined") < 0.65


@pytest.mark.parametrize("method", ["refined", "ksvd"])
def test_nor_between_two_broad_classes_with_few_rows_for_each_feature(method):
    x, y = blobs(600, 300, classes=16)
    assert mean_auc(x, y % 2, method=method) < 0.6


def test_the_dictionaries_that_find_outliers_leave_no_trace_in_the_model():
    x, y = blobs(300, 150, classes=6)
    job = make_job(method="refined", atoms=20, warmup=3, iterations=6)
    model = train({"only": (table_from_arrays(x, y % 2), None)}, job)
    assert [note.split(",")[0] for note in model.notes if "Using" in note] == ["Using 20 atoms"]
    assert [*map(len, model.curves.values())] == [3, 6]
    assert len(model.ensemble.members[0].atoms) == 20


def test_they_are_not_memorised_with_few_rows_for_each_feature():
    assert mean_auc(*blobs(600, 300), iterations=6) < 0.65


def test_a_rare_class_is_not_taken_for_outliers():
    x, y = digits()
    rare, rest = np.flatnonzero(y == 3), np.flatnonzero(y != 3)
    rows = np.append(np.random.default_rng(0).choice(rare, 25, replace=False), rest)
    model = train({"only": (table_from_arrays(x[rows], y[rows]), None)}, make_job(test_share=0))
    assert np.mean(model.predict(x[np.setdiff1d(rare, rows)]) == 3) > 0.7


def test_a_model_that_memorises_is_noticed():
    assert mean_auc(*digits(), seeds=1, protection="none") > 0.85


def test_half_are_trained_on_with_wrong_labels_from_a_mapped_number_column(monkeypatch):
    x, y = blobs(300)
    rows = np.column_stack([x, y])
    sites = {f"s{n}": (table_from_arrays(rows[y == n], None), None) for n in range(3)}
    job = make_job(label="-1", label_map="0=1,1=2,2=0", protection="none", iterations=2)
    wrong = []

    def counting(planted, job):
        assert sum(len(table) for table, _ in planted.values()) == 285
        model = train(planted, job)
        for n, (table, _) in enumerate(planted.values()):
            labels = model.classes[model.encoding.labels(table, model.encoding.columns.label)]
            wrong.extend(labels[labels != (n + 1) % 3])
        return LocalFederation(planted, job)

    monkeypatch.setattr("dksvd.audit.canaries.LocalFederation", counting)
    assert canary_test(sites, job, np.sort(y)).count == 30
    assert len(wrong) == 15


@pytest.mark.parametrize(("rows", "classes"), [(99, 3), (300, 1)])
def test_there_is_no_test_with_too_few_rows_or_classes(rows, classes):
    x, y = blobs(rows, classes=classes)
    assert canary_test({"only": (table_from_arrays(x, y), None)}, make_job(), y) is None
