"""Logistic regression, boosted trees, and the default's choice among them."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.daemons import Federation
from dksvd import DksvdError
from dksvd.aggregation.contribution import MIN_SUPPORT
from dksvd.files.frames import as_table
from dksvd.methods import make_job
from dksvd.methods.tabular.histograms import best_splits
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.models.linear import LinearClassifier
from dksvd.models.trees import BoostedTrees
from dksvd.pipeline.model import load_model
from dksvd.simulation.federation import LocalFederation, simulate
from dksvd.sparse.dictionary import unit_rows
from dksvd_cli.main import main
from tests.samples import blobs, digits, split


def patients(rows, seed=0, interaction=0.0, offset=0.0):
    """Risk rises with age, has a U in the pulse, and is high in one ward and without a test."""
    random = np.random.default_rng(seed)
    age, pulse, dose, idle = random.standard_normal((4, rows))
    ward, untested = random.choice(["east", "west", "acute"], rows), random.random(rows) < 0.3
    log_odds = age + 0.6 * pulse**2 + (ward == "acute") + untested - 1.2
    log_odds += offset + interaction * dose * (2 * (ward == "east") - 2 / 3)
    test = np.where(untested, np.nan, random.random(rows))
    frame = pd.DataFrame(
        {"age": 60 + 10 * age, "pulse": pulse, "dose": dose, "idle": idle, "test": test}
    )
    return frame.assign(ward=ward), (random.random(rows) < expit(log_odds)).astype(int), log_odds


def trained(rows, seed=0, method="auto", settings=None, **shape):
    x, y, _ = patients(rows, seed, **shape)
    return simulate(split(x, y, 3), method=method, **settings or {})


def excess_loss(model, **shape):
    x, y, log_odds = patients(8000, 99, **shape)
    return log_loss(y, model.predict_proba(x)) - log_loss(y, expit(log_odds))


def kinds(model):
    return {type(member) for member in model.ensemble.members}


@pytest.fixture(scope="module")
def model():
    return trained(3000)


def test_logistic_regression_follows_curves_categories_and_gaps():
    assert excess_loss(trained(3000, method="logistic")) < 0.015


def test_trees_find_an_interaction_whose_columns_say_nothing_alone():
    lines, trees = (trained(3000, method=own, interaction=1.5) for own in ("logistic", "trees"))
    assert excess_loss(trees, interaction=1.5) < 0.05 < excess_loss(lines, interaction=1.5) / 2


def test_trees_learn_many_classes():
    x = np.random.default_rng(0).uniform(-1, 1, (3000, 3))
    y = (x[:, 0] > 0) + (x[:, 1] * x[:, 2] > 0).astype(int)
    model = simulate([(x[:2000], y[:2000])], method="trees", iterations=90)
    assert (model.predict(x[2000:]) == y[2000:]).mean() > 0.93


def test_no_leaf_rests_on_a_few_rows():
    x, y, _ = patients(300)
    settings = {"iterations": 30, "test_share": 0, "validation_share": 0}
    model = simulate(split(x, y, 3), method="trees", **settings)
    trees = model.ensemble.member(BoostedTrees)
    bins, fewest = trees.extractor.apply(next(model.features(model.aligned(x)))), []
    for columns, right, leaves in zip(trees.columns, trees.right, trees.leaves, strict=True):
        sides, node = np.unpackbits(right, axis=1, bitorder="little"), np.zeros(len(x), int)
        for _ in range(trees.depth):
            node = 2 * node + 1 + sides[node, bins[np.arange(len(x)), columns[node]]]
        rows = np.bincount(node - len(columns), minlength=len(leaves))
        fewest.append(rows[leaves.any(axis=1)].min())
    assert min(fewest) >= MIN_SUPPORT


def test_the_kernel_finds_the_best_of_all_subsets_of_categories():
    sums = np.column_stack([np.random.default_rng(0).normal(0, 9, 7), np.full(7, 10.0)])
    _, (gain,), (right,) = best_splits(
        sums[None], np.array([0, 7]), np.zeros(1, bool), 1.0, 0.0, 1.0
    )

    def gain_of(side):
        parts = sums[side].sum(axis=0), sums[~side].sum(axis=0), sums.sum(axis=0)
        return np.dot([1, 1, -1], [slope**2 / (curve + 1) for slope, curve in parts])

    best = max(gain_of(subset >> np.arange(7) & 1 == 1) for subset in range(128))
    assert gain == pytest.approx(best) and gain_of(right) == pytest.approx(best)


def test_odds_ratios_and_intervals_are_those_of_pooled_maximum_likelihood():
    x, y, _ = patients(4000)
    x = x[["age", "pulse", "ward"]].replace("west", "east")
    model = simulate(split(x, y, 3), method="logistic", effects="linear")
    terms = np.column_stack([x["age"], x["pulse"], x["ward"] == "acute", np.ones(len(x))])
    pooled = LogisticRegression(C=np.inf, fit_intercept=False, solver="newton-cholesky").fit(
        terms, y
    )
    variances = pooled.predict_proba(terms).prod(axis=1)
    errors = np.sqrt(np.linalg.inv(terms.T * variances @ terms).diagonal())
    ratios = model.explanation.odds_ratios
    assert [own.term for own in ratios] == ["per unit", "per unit", "acute vs east"]
    for own, weight, error in zip(ratios, pooled.coef_[0], errors, strict=False):
        expected = weight + 1.96 * error * np.array([0, -1, 1])
        assert np.abs(np.log([own.ratio, *own.interval]) - expected).max() < error / 5


def test_a_column_that_repeats_another_has_no_odds_ratio():
    x, y, _ = patients(1000)
    model = simulate([(x.assign(months=12 * x["age"]), y)], method="logistic", effects="linear")
    unknown = {own.column for own in model.explanation.odds_ratios if own.ratio is None}
    assert unknown == {"age", "months"} and "2 odds ratios are unknown" in " ".join(model.notes)


def test_the_default_chooses_by_the_kind_of_data_and_says_so(model):
    assert DictionaryClassifier not in kinds(model) and "categories or gaps" in " ".join(
        model.notes
    )
    x, y = digits()
    auto, refined = (
        simulate([(x[:400], y[:400])], method=own, protection="none") for own in ("auto", "refined")
    )
    assert auto.fingerprint == refined.fingerprint and "signals" in " ".join(auto.notes)


def test_options_of_the_dictionaries_need_no_method():
    model = trained(300, settings={"atoms": 8, "iterations": 2})
    assert len(model.ensemble.member(DictionaryClassifier).atoms) == 8
    with pytest.raises(DksvdError, match="--method trees does not take --atoms"):
        make_job(method="trees", atoms=8)


def test_being_missing_can_be_the_whole_signal():
    x, y = np.random.default_rng(0).random((900, 2)), np.arange(900) // 3 % 2
    x[y == 1, 0] = np.nan
    assert (simulate(split(x[:600], y[:600], 3)).predict(x[600:]) == y[600:]).all()


def test_diagnosis_codes_are_categories_although_most_look_like_numbers():
    codes = [*["250.1", "428", "250.10"] * 200, *(f"V{number}" for number in range(50, 62))]
    x, y = pd.DataFrame({"code": codes}), np.equal(codes, "250.1")
    assert (simulate([(x, y)]).predict(x) == y).all()
    with pytest.raises(DksvdError, match="mixes numbers and text"):
        simulate([(x[:-11], y[:-11])])


def test_two_runs_give_nearly_the_same_risks(model):
    x = patients(2000, 99)[0]
    moves = np.abs(model.predict_proba(x) - trained(3000).predict_proba(x))
    assert np.quantile(moves, 0.95) < 0.05


def test_daemons_and_one_process_give_the_same_trees(tmp_path):
    x, y, _ = patients(600, interaction=2)
    tables = {f"s{n}": (as_table(*own), None) for n, own in enumerate(split(x, y, 3))}
    settings = {"method": "trees", "iterations": 20, "protection": "none"}
    with Federation(tmp_path, tables, least_protection="none") as federation:
        model = federation.train(**settings).model
    assert model.fingerprint == LocalFederation(tables, make_job(**settings)).run().fingerprint


PRIVATE = {"epsilon": 1, "classes": "0,1", "levels": "ward=east,west,acute"}


def test_a_private_model_of_a_rare_outcome_ranks_well_and_has_the_right_mean_risk():
    model = trained(20_000, settings=PRIVATE, offset=-3.7)
    x, y, log_odds = patients(20_000, 99, offset=-3.7)
    risks = model.predict_proba(x)[:, 1]
    assert y.mean() < 0.07 and risks.mean() == pytest.approx(expit(log_odds).mean(), rel=0.1)
    straight = log_odds - 0.6 * x["pulse"] ** 2  # the best that straight lines could do
    assert roc_auc_score(y, risks) > roc_auc_score(y, straight)


@pytest.mark.parametrize("method", ["auto", "trees", "refined"])
def test_a_private_model_of_nothing_predicts_the_prevalence(method):
    x, y = patients(4000)[0], patients(4000, 1)[1]
    model = simulate(split(x[:2000], y[:2000], 3), method=method, **PRIVATE)
    prevalence = np.full(2000, y.mean())
    assert log_loss(y[2000:], model.predict_proba(x[2000:])) < 1.01 * log_loss(y[2000:], prevalence)


def test_private_embeddings_of_many_classes_get_a_linear_head():
    x, y = blobs(3000, 128, classes=20)
    x = unit_rows(x + 3 * np.random.default_rng(1).standard_normal(x.shape))
    model = simulate(split(x[:2400], y[:2400], 3), epsilon=3, classes=[*range(20)])
    assert kinds(model) == {LinearClassifier} and (model.predict(x[2400:]) == y[2400:]).mean() > 0.9


def test_importance_and_effects_show_what_the_risk_rests_on(model):
    importance, effects = model.explanation.importance, model.explanation.effects
    assert next(iter(importance)) == "age"
    assert min(importance[name] for name in ("pulse", "test", "ward")) > 3 * importance["idle"]
    pulse, test, ward = (
        next(e for e in effects if e.column == n) for n in ("pulse", "test", "ward")
    )
    assert pulse.log_odds["1"] == pytest.approx(0.6 * np.square(pulse.values), abs=0.6)
    assert test.missing["1"] == pytest.approx(1, abs=0.35)
    by_ward = dict(zip(ward.categories, ward.log_odds["1"], strict=True))
    assert by_ward["acute"] - by_ward["east"] == pytest.approx(1, abs=0.35)


def test_predict_names_the_columns_that_moved_each_row(model, tmp_path):
    usual = {"age": 60, "pulse": 0, "dose": 0, "idle": 0, "test": 0.5, "ward": "east"}
    odd = [usual | {"age": 85}, usual | {"pulse": -2.2}, usual | {"age": 35}]
    pd.DataFrame(odd).to_csv(rows := tmp_path / "new.csv", index=False)
    model.save(path := tmp_path / "model.dksvd")
    out = tmp_path / "out.csv"
    assert not main(["predict", str(path), str(rows), "--out", str(out), "--explain"])
    written = pd.read_csv(out)
    assert [*written["prediction"]] == [1, 1, 0] and [*written["reason_1"]] == [
        "age",
        "pulse",
        "age",
    ]
    assert (written["log_odds_1"] > 1).all()


@pytest.mark.parametrize("tick", ["x", 1.0])
def test_a_ticked_box_is_named_as_a_reason(tick, tmp_path):
    random = np.random.default_rng(0)
    ticked = random.random(2000) < 0.2
    x = pd.DataFrame({"box": pd.Series([tick] * 2000).where(ticked), "idle": random.random(2000)})
    y = random.random(2000) < np.where(ticked, 0.9, 0.1)
    simulate(split(x, y, 3)).save(tmp_path / "model.dksvd")
    model = load_model(tmp_path / "model.dksvd")
    found = model.contributions(x)["box"]
    assert (found[ticked] > 2).all() and np.allclose(found[~ticked], 0)
    assert next(iter(model.explanation.importance)) == "box"


@pytest.mark.parametrize("method", ["logistic", "trees", "refined"])
def test_a_contribution_is_the_change_in_log_odds_from_the_typical_value(method):
    x, y, _ = patients(3000, interaction=2)
    model = simulate(split(x, y + (x["age"] > 70), 3), method=method)
    x, values = x[:40], model.explanation.typical
    typical = dict(zip(model.encoding.columns.numbers, values, strict=False))
    (wards,) = model.encoding.categories
    typical["ward"] = wards[np.argmax(values[-len(wards) :])]
    best = np.arange(40), model.predict_proba(x).argmax(axis=1)
    found = model.contributions(x)
    assert found.keys() == typical.keys()
    for name, value in typical.items():
        own, other = (logit(model.predict_proba(t)[best]) for t in (x, x.assign(**{name: value})))
        np.testing.assert_allclose(found[name], own - other, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*outside the training range")
def test_wild_values_in_a_column_of_mostly_zeros_all_get_like_log_odds():
    random, rows = np.random.default_rng(0), 40_000
    change = random.integers(1, 60, rows) * (random.random(rows) < 0.05).astype(float)
    y = (change > 30).astype(int)
    change[:60], y[:60] = np.geomspace(200, 5000, 60), 0
    x = pd.DataFrame({"change": change, "idle": random.random(rows)})
    model = simulate(split(x, y, 3), method="logistic")
    assert np.ptp(model.logits(x[:60]) @ [-1, 1]) < 10
    assert (model.predict(x[60:]) == y[60:]).mean() > 0.995
