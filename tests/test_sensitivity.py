"""What the noise and the accountant rest on: one row moves each release by at most its bound."""

from collections import defaultdict
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from dp_accounting import get_sigma_gaussian
from scipy.stats import norm

from dksvd.aggregation.aggregator import Aggregator
from dksvd.aggregation.contribution import Kind, Selection
from dksvd.base.records import digest
from dksvd.data.table import Texts, table_from_arrays
from dksvd.engine.site import Site
from dksvd.methods import make_job
from dksvd.pipeline.studies import make_any_job
from dksvd.pipeline.validation import validation_job
from dksvd.simulation.federation import LocalFederation, fit
from dksvd.steps import vocabulary
from tests.replays import replay
from tests.samples import QUICK, blobs, digits, stripes

ROWS_TRIED = 12  # the first of each table: its odd rows, and some usual ones
COUNTERS = "step", "stage", "iteration", "spent"  # the trainer's, not the step's
MANY = ",".join(map(str, range(34)))  # enough classes for a row to be coded under some only
SET_UP = vocabulary.STAGE.name, "counting"  # the stages that every row is in
SHORT = {"warmup": 2, "iterations": 3}


def with_odd_rows(x, y):
    """Huge, zero, half missing, a lone spike, mislabelled, a copy, and a negative."""
    x, y = x.astype(float), y.copy()
    flat = x.reshape(len(x), -1)
    flat[0] *= 1e6
    flat[1], flat[2, ::2], flat[3], flat[3, 1] = 0, np.nan, 0, -1e3
    y[4] = (y[4] + 1) % (y.max() + 1)
    flat[5], y[5] = flat[7], y[7]
    flat[6] *= -1
    return table_from_arrays(x, y)


def mixed_table(rows=900):
    x, y = blobs(rows, 6)
    x[:, 5] += 1e6  # a date, which takes closer histograms
    table = with_odd_rows(x, y)
    ward = Texts.of(np.array(["unique", *np.resize(["east", "west"], rows - 1)]))
    return replace(table, texts=table.texts | {"ward": ward}, order=(*table.order, "ward"))


def wide_table():
    return with_odd_rows(*blobs(300, 400))


def images():
    x, y = digits()
    return with_odd_rows(x[y < 3].reshape(-1, 8, 8), y[y < 3])


def odd_pictures():
    """Of two channels: one far beyond any scale, a lone pixel, and a checkerboard."""
    x, y = stripes(90, (12, 12, 2))
    x[0] = 1e20 * x[0] + 1e22
    x[1] = 1e6 * (np.arange(288) == 150).reshape(12, 12, 2)
    x[2] = 50 * (np.indices((12, 12, 2)).sum(axis=0) % 2)
    return table_from_arrays(x, y)


def copies_in_groups():
    """Enough rows that steps sample them, and so few distinct ones that most are copies."""
    x, y = blobs(4, 3, classes=2, seed=1)
    table = table_from_arrays(np.tile(x, (3000, 1)), np.tile(y, 3000))
    patient = Texts.of(np.arange(12_000).astype(str))
    return replace(table, texts=table.texts | {"id": patient}, order=(*table.order, "id"))


def long_tailed_codes():
    table = mixed_table()
    codes = Texts.of(np.array([f"C{n % 3 if n % 2 else n}" for n in range(len(table))]))
    return replace(table, texts=table.texts | {"ward": codes})


def visits():
    """Patients with one to forty rows each. The first has them all in a ward of their own."""
    table, random = mixed_table(1500), np.random.default_rng(0)
    patient = np.concatenate([[0], random.geometric(0.004, 1460), np.zeros(39, int)])
    ward = Texts.of(np.where(patient == 0, "isolation", np.where(patient % 2, "east", "west")))
    texts = table.texts | {"id": Texts.of(patient), "ward": ward}
    return replace(table, texts=texts, order=(*table.order, "id"))


@dataclass
class Step:
    stage: object
    before: object
    after: object
    releases: list
    sums: list


def record_run(table, job, monkeypatch, model=b""):
    """The first site's steps, in a federation of three that each hold the table."""
    federation = LocalFederation(dict.fromkeys("abc", (table, None)), job, model=model)
    first, releases, sums, steps = federation.first, [], [], []

    def add(release, place, budget):
        total = yield from Aggregator.add(first.aggregator, release, place, budget)
        releases.append(release)
        sums.append(replace(total, values=total.values.copy()))
        return total

    def select(selection, place, budget):
        releases.append(selection)
        sums.append(Aggregator.select(first.aggregator, selection, place, budget))
        return sums[-1]

    monkeypatch.setattr(first.aggregator, "add", add)
    monkeypatch.setattr(first.aggregator, "select", select)
    monkeypatch.setattr("dksvd.steps.iblt.secrets", SimpleNamespace(randbits=lambda bits: 1))
    while not first.finished:
        stage, before, earlier = first.stage, first.state, len(sums)
        federation.step()
        steps.append(Step(stage, before, first.state, releases[earlier:], sums[earlier:]))
    return steps


def relative_move(whole, less):
    """How far a request moved, as a share of its bound. With a bound of zero, none may."""
    if isinstance(whole, Selection):
        assert replace(whole, counts={}) == replace(less, counts={})
        moves = [rows - less.counts.get(key, 0) for key, rows in whole.counts.items()]
        assert set(moves) <= {0, 1} and less.counts.keys() <= whole.counts.keys()
        return sum(moves) / whole.keys_per_row
    outlines = [replace(own, values=own.values.shape, layouts=()) for own in (whole, less)]
    assert outlines[0] == outlines[1]
    if not whole.sensitivity:
        return float(not np.array_equal(whole.values, less.values)) * 2
    return np.linalg.norm(whole.values - less.values) / whole.sensitivity


def bounded_moves(table, job, monkeypatch, model=b""):
    """Take out one row or group at a time. No request may move by more than its bound.

    Returns the largest move, as a share of the bound, for each kind and each (stage, row).
    """
    steps, reached = record_run(table, job, monkeypatch, model), defaultdict(float)
    groups = table.texts[job.group].codes if job.group else np.arange(len(table))
    for row in range(ROWS_TRIED):
        rest = table.take(np.flatnonzero(groups != groups[row]))
        site = Site(job, rest, sites=3, name="a", names=tuple("abc"))
        for step in steps:
            name = step.stage.name
            releases, after = replay(step.stage.step(site, step.before), step.sums)
            # All but the values, and so each message's size and the model, follows from the sums.
            counted = {counter: getattr(step.after, counter) for counter in COUNTERS}
            assert digest(after.replace(**counted)) == digest(step.after), name
            for whole, less in zip(step.releases, releases, strict=True):
                moved, kind = relative_move(whole, less), getattr(whole, "kind", Selection)
                assert moved < 1.001, (name, kind, row)
                for key in kind, (name, row):
                    reached[key] = max(reached[key], moved)
    return reached


CASES = {
    "refined": (mixed_table, {}),
    "refined, wide": (wide_table, {}),
    "refined, many classes": (lambda: with_odd_rows(*blobs(2000, 6, 34)), {"classes": MANY}),
    "dksvd": (mixed_table, {"method": "dksvd"}),
    "dksvd, long codes": (mixed_table, {"method": "dksvd", "sparsity": 8, "gamma": 50}),
    "ksvd": (mixed_table, {"method": "ksvd", "sparsity": 6}),
    "no labels": (lambda: table_from_arrays(blobs(300)[0], None), {"method": "ksvd"}),
    "images": (images, {}),
    "epsilon": (mixed_table, {"epsilon": 8, "classes": "0,1,2"}),
    "epsilon, images": (images, {"epsilon": 8, "classes": "0,1,2"}),
    "copies": (copies_in_groups, {"ignore": "id"}),
    "copies in groups": (copies_in_groups, {"group": "id"}),
    "long-tailed codes": (long_tailed_codes, {}),
    "visits": (visits, {"group": "id"}),
    "visits, dksvd": (visits, {"group": "id", "method": "dksvd"}),
    "visits, epsilon": (visits, {"group": "id", "epsilon": 20}),
}


@pytest.mark.parametrize("case", CASES)
def test_one_row_moves_each_release_by_at_most_its_bound(case, monkeypatch):
    make_table, settings = CASES[case]
    reached = bounded_moves(
        make_table(), make_job(**{"method": "refined"} | SHORT | settings), monkeypatch
    )
    assert reached[Kind.CLASS_MEANS] > 0.9 and reached[Kind.ATOMS] > 0


@pytest.mark.parametrize(("features", "iterations"), [(6, None), (400, 6)])
def test_the_bounds_hold_to_the_end_of_refining(features, iterations, monkeypatch):
    job = make_job(warmup=1, iterations=iterations, test_share=0, validation_share=0.3)
    reached = bounded_moves(with_odd_rows(*blobs(300, features)), job, monkeypatch)
    for kind in Kind.CLASS_MEANS, Kind.USAGE, Kind.ATOMS, Kind.COVARIANCE:
        assert reached[kind] > 1e-3, kind.name


@pytest.mark.parametrize("method", ["refined", "ksvd"])
def test_the_bounds_hold_where_small_dictionaries_find_the_outliers(method, monkeypatch):
    table = with_odd_rows(*blobs(150, 200, classes=2))
    reached = bounded_moves(table, make_job(method=method, **SHORT), monkeypatch)
    assert reached["finding outliers", 4] > 0 and reached[Kind.ATOMS] > 0


def two_classes():
    table = mixed_table(450)
    return table.take(np.flatnonzero((table.texts["y"].codes < 2) | (np.arange(450) < ROWS_TRIED)))


def wide_mixed_table():
    x, y = blobs(200, 100)
    return with_odd_rows(x * np.geomspace(1e-3, 1e3, 100), y)


def embeddings():
    x, y = blobs(600, 64)
    return with_odd_rows(x / np.linalg.norm(x, axis=1, keepdims=True), y)


TWO = {"classes": "0,1"}
TABULAR_CASES = {
    "trees": (lambda: mixed_table(450), {"method": "trees", "iterations": 5}),
    "trees, two classes": (two_classes, {"method": "trees", "iterations": 5} | TWO),
    "trees, epsilon": (two_classes, {"method": "trees", "iterations": 5, "epsilon": 20} | TWO),
    "ranked columns": (wide_mixed_table, {"method": "logistic", "iterations": 1}),
    "odds ratios": (
        two_classes,
        {"method": "logistic", "effects": "linear", "iterations": 1} | TWO,
    ),
    "embeddings, epsilon": (embeddings, {"method": "logistic", "epsilon": 8, "classes": "0,1,2"}),
}


@pytest.mark.parametrize("case", TABULAR_CASES)
def test_the_bounds_hold_for_logistic_regression_and_trees(case, monkeypatch):
    make_table, settings = TABULAR_CASES[case]
    reached = bounded_moves(make_table(), make_job(**settings), monkeypatch)
    assert reached[Kind.GRADIENTS] > 0.3 and reached[Kind.IMPORTANCE] > 0
    assert "trees" not in case or reached[Kind.GRADIENT_HISTOGRAMS] > 0.3


def test_any_image_reaches_a_bound_of_the_image_features(monkeypatch):
    reached = bounded_moves(odd_pictures(), make_job(**SHORT, test_share=0), monkeypatch)
    assert min(reached["image features", row] for row in range(ROWS_TRIED)) > 0.99


@pytest.mark.parametrize("method", ["refined", "dksvd", "ksvd"])
@pytest.mark.parametrize(("make_table", "colluders"), [(mixed_table, 1), (images, 2)])
def test_the_sums_of_a_run_together_keep_to_epsilon(method, make_table, colluders, monkeypatch):
    job = make_job(method=method, epsilon=8, colluders=colluders, classes="0,1,2", **SHORT)
    assert 0.5 < share_spent(record_run(make_table(), job, monkeypatch), job) <= 1 + 1e-9


@pytest.mark.parametrize("method", ["auto", "refined", "trees"])
def test_a_test_row_is_in_no_sum_of_training(method, monkeypatch):
    job = make_job(method=method, epsilon=8, classes="0,1,2", test_share=0.5, iterations=2)
    reached = bounded_moves(mixed_table(), job, monkeypatch)
    moved = [key for key, move in reached.items() if isinstance(key, tuple) and move]
    tested = {row for stage, row in moved if stage == "evaluation"}
    trained = {row for stage, row in moved if stage not in (*SET_UP, "evaluation")}
    assert tested and trained and not tested & trained


def study(kind, table, **settings):
    """A job, and the model that it evaluates."""
    settings |= {"classes": "0,1,2"}
    if kind == "describe":
        return make_any_job(method=kind, **settings), b""
    if kind == "evaluate":
        model = fit(table, make_job(**QUICK, protection="none", ignore=settings.get("group", ())))
        return validation_job(model, model.to_bytes(), **settings), model.to_bytes()
    return make_job(**QUICK | {"warmup": 1, "iterations": 1} | settings | kind), b""


STUDIES = ["describe", "evaluate", {"folds": 2}, {"leave_site_out": True}]


@pytest.mark.parametrize("kind", STUDIES, ids=str)
def test_one_group_moves_each_release_of_a_study_by_at_most_its_bound(kind, monkeypatch):
    job, model = study(kind, table := visits(), group="id")
    reached = bounded_moves(table, job, monkeypatch, model)
    assert reached[Kind.HISTOGRAMS if kind == "describe" else Kind.EVALUATION] > 0.99


@pytest.mark.parametrize("kind", STUDIES, ids=str)
def test_all_parts_of_a_study_together_keep_to_epsilon(kind, monkeypatch):
    job, model = study(kind, table := mixed_table(), epsilon=8)
    assert 0.5 < share_spent(record_run(table, job, monkeypatch, model), job) <= 1 + 1e-9


def share_spent(steps, job):
    """Of the budget, by the rows that spend most, worked out from the noise that the sums had."""
    if steps[-1].stage.unused_rows:
        counted = [step for step in steps if step.stage.name in SET_UP]
        return max(_spent(steps[:-1], job), _spent([*counted, steps[-1]], job))
    return _spent(steps, job)


def _spent(steps, job):
    sums = [pair for step in steps for pair in zip(step.releases, step.sums, strict=True)]
    left = (3 - job.colluders) / 3  # of the noise's variance, once colluders take out their own
    spent = 0
    for request, answer in sums:
        if isinstance(request, Selection):
            # The threshold leaves a lone row's keys a chance of δ/2, which gives away the noise.
            noise = (answer.threshold - 1) / norm.isf(job.delta / 2 / request.keys_per_row)
            spent += request.keys_per_row / noise**2
        elif request.sensitivity:
            spent += (request.sensitivity / answer.noise) ** 2 / left
    return spent * get_sigma_gaussian(job.epsilon, job.delta / 2) ** 2
